"""/tokenize and /detokenize, as vLLM has them."""

from latentserve.errors import RequestError
from latentserve.runtime.chat.bodies import DetokenizeBody, Json, TokenizeBody
from latentserve.runtime.chat.logprobs import token_text
from latentserve.runtime.chat.model import ChatModel
from latentserve.runtime.tokenizer.validation import short_enough

MIN_DETOKENIZE_LIMIT = 1 << 18  # ids; a longer context raises it


def tokenize(model: ChatModel, body: TokenizeBody) -> Json:
    if body.prompt is None:
        if not body.messages:
            raise RequestError("give a prompt or messages", field="prompt")
        if body.add_special_tokens:
            raise RequestError("a chat template writes its own", field="add_special_tokens")
        ids = model.chat_prompt(body)
    elif body.messages or body.tools or body.chat_template_kwargs:
        raise RequestError("give a prompt or the fields of a chat, not both", field="prompt")
    else:
        text = short_enough(body.prompt, model.codec, model.context, "prompt")
        ids = model.codec.encode(text, body.add_special_tokens is not False)
    texts = {"token_strs": [token_text(model.codec, token) for token in ids]} if body.return_token_strs else {}
    return {"count": len(ids), "max_model_len": model.context, "tokens": ids} | texts


def detokenize(model: ChatModel, body: DetokenizeBody) -> Json:
    if len(body.tokens) > (limit := max(model.context, MIN_DETOKENIZE_LIMIT)):
        raise RequestError(f"give at most {limit}", "too_large", field="tokens")
    if body.tokens and not 0 <= min(body.tokens) <= max(body.tokens) < model.vocab_size:
        raise RequestError(f"holds a token id outside the vocabulary of {model.vocab_size}", field="tokens")
    return {"prompt": model.codec.decode(body.tokens)}
