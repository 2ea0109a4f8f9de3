"""A request to Anthropic's Messages API, as a chat. Keys of a block that are not named here are hints."""

import itertools
from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from msgspec import Struct

from latentserve.errors import RequestError
from latentserve.runtime.chat.bodies import ChatBody, Effort, Json

from .translation import ToolName, TranslatedBody

BILLING_NOTE = "x-anthropic-billing-header:"  # Claude Code's first system block, which varies and would spoil the cache


class Text(Struct, tag="text"):
    text: str


class TextSource(Struct):
    type: Literal["text"]
    data: str


class Document(Struct, tag="document"):
    source: TextSource
    title: str | None = None
    context: str | None = None


class Thinking(Struct, tag="thinking"):
    thinking: str


class RedactedThinking(Struct, tag="redacted_thinking"):
    """Only Anthropic can read it."""


class ToolUse(Struct, tag="tool_use"):
    id: str
    name: str
    input: Json


class ToolReference(Struct, tag="tool_reference"):
    """Brings in a deferred tool."""

    tool_name: str


class ToolResult(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[Text | Document | ToolReference] | None = None
    is_error: bool | None = None
    status: Literal["completed", "failed"] | None = None


class Tool(Struct):
    type: str | None = None
    name: ToolName | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    def __post_init__(self) -> None:
        if self.type not in (None, "custom"):
            raise ValueError(f"{self.type!r:.50} is one of Anthropic's own tools, which this server does not have")
        if self.name is None or self.input_schema is None:
            raise ValueError("needs a `name` and an `input_schema`")


class NamedTool(Struct, tag="tool_reference"):
    name: str


class DefinedTool(Struct, tag="tool_definition"):
    definition: Tool


class ToolAddition(Struct, tag="tool_addition"):
    tool: NamedTool | DefinedTool


class ToolRemoval(Struct, tag="tool_removal"):
    tool: NamedTool


Block = Text | Document | Thinking | RedactedThinking | ToolUse | ToolResult | ToolAddition | ToolRemoval
ROLE_OF_BLOCK = {Thinking: "assistant", ToolUse: "assistant", ToolResult: "user"}


class Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block] = ""
    clear_at: Literal["next_user_message", "never"] | None = None

    def __post_init__(self) -> None:
        for block in self.blocks:
            if (role := ROLE_OF_BLOCK.get(type(block), self.role)) != self.role:
                raise ValueError(f"a {block.__struct_config__.tag} block belongs in a message of the {role}")

    @property
    def blocks(self) -> list[Block]:
        return [Text(self.content)] if isinstance(self.content, str) else self.content


class ToolChoice(Struct, forbid_unknown_fields=True):
    type: Literal["auto", "any", "tool", "none"]
    name: ToolName | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None


class OutputFormat(Struct, forbid_unknown_fields=True):
    type: Literal["json_schema"]
    schema: Json


class OutputConfig(Struct, forbid_unknown_fields=True):
    effort: Effort | None = None
    format: OutputFormat | None = None
    task_budget: Any = None  # a hint


class ClearThinking(Struct):
    """The chat template decides which turns keep their thinking."""

    type: Literal["clear_thinking_20251015"]


class ContextManagement(Struct):
    edits: list[ClearThinking] = []


class Metadata(Struct):
    user_id: str | None = None


class MessagesBody(TranslatedBody, kw_only=True):
    OWN_NAMES: ClassVar = {"response_format": "output_config.format", "stop": "stop_sequences"}

    messages: list[Message]
    system: str | list[Text] = ""
    stop_sequences: list[str] | None = None
    tools: list[Tool] = []
    tool_choice: ToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # its place while it was in beta
    metadata: Metadata | None = None
    # Hints.
    context_management: ContextManagement | None = None
    cache_control: Any = None
    diagnostics: Any = None
    inference_geo: Any = None
    speed: Any = None

    def __post_init__(self) -> None:
        self.user = self.user or (self.metadata and self.metadata.user_id)

    def as_chat(self) -> ChatBody:
        if not self.messages:
            raise RequestError("is empty", field="messages")
        config = self.output_config or OutputConfig()
        form = config.format or self.output_format
        choice = self.tool_choice or ToolChoice("auto")
        if choice.type == "tool" and choice.name is None:
            raise RequestError("is required", field="tool_choice.name")
        named = {"type": "function", "function": {"name": choice.name}}
        thinking = self.thinking
        return self.chat(
            {
                "messages": self._turns(),
                "tools": self._tools(),
                "tool_choice": {"any": "required", "tool": named}.get(choice.type, choice.type),
                "parallel_tool_calls": not choice.disable_parallel_tool_use,
                "stop": self.stop_sequences,
                "thinking": thinking and {"type": thinking.type, "budget_tokens": thinking.budget_tokens},
                "reasoning_effort": config.effort if thinking else None,  # alone, it would switch the thinking on
                "response_format": form
                and {"type": "json_schema", "json_schema": {"schema": form.schema, "strict": True}},
            }
        )

    def _turns(self) -> list[Json]:
        system = [Text(self.system)] if isinstance(self.system, str) else self.system
        turns = list(_turns("system", [block for block in system if not block.text.startswith(BILLING_NOTE)]))
        last_user = max((at for at, each in enumerate(self.messages) if each.role == "user"), default=0)
        shown = (
            each for at, each in enumerate(self.messages) if at >= last_user or each.clear_at != "next_user_message"
        )
        for role, run in itertools.groupby(shown, lambda message: message.role):
            turns += _turns(role, [block for message in run for block in message.blocks])
        if turns and (last := turns[-1])["role"] == "assistant" and not last["tool_calls"]:
            if last["content"] or last["reasoning"]:
                last["prefix"] = True
            else:
                turns.pop()
        return turns

    def _tools(self) -> list[Json]:
        """Those that the model has by the end of the messages."""
        known = {tool.name: tool for tool in self.tools}
        shown = {tool.name: not tool.defer_loading for tool in self.tools}
        for block in (block for message in self.messages for block in message.blocks):
            match block:
                case ToolResult(content=list(parts)):
                    shown |= {part.tool_name: True for part in parts if isinstance(part, ToolReference)}
                case ToolAddition(DefinedTool(tool)):
                    known[tool.name] = tool
                    shown[tool.name] = True
                case ToolAddition(NamedTool(name)) | ToolRemoval(NamedTool(name)):
                    shown[name] = isinstance(block, ToolAddition)
        return [_function(tool) for name, tool in known.items() if shown[name]]


def _function(tool: Tool) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
    return {"type": "function", "function": function | {"strict": tool.strict}}


def _text(blocks: list[Any]) -> str:
    texts = []
    for block in blocks:
        match block:
            case Text():
                texts.append(block.text)
            case Document():
                texts += filter(None, (block.title, block.context, block.source.data))
            case ToolReference():
                texts.append(f"The tool {block.tool_name} can now be called.")
    return "\n".join(texts)


def _turns(role: str, blocks: list[Any]) -> Iterator[Json]:
    text = _text(blocks)
    if role == "assistant":
        calls = [
            {"id": block.id, "function": {"name": block.name, "arguments": block.input}}
            for block in blocks
            if isinstance(block, ToolUse)
        ]
        reasoning = "\n".join(block.thinking for block in blocks if isinstance(block, Thinking))
        yield {"role": role, "content": text, "reasoning": reasoning, "tool_calls": calls}
        return
    results = [block for block in blocks if isinstance(block, ToolResult)]
    for result in results:
        content = _text(result.content) if isinstance(result.content, list) else result.content or ""
        failed = result.is_error or result.status == "failed"
        yield {
            "role": "tool",
            "tool_call_id": result.tool_use_id,
            "content": f"Error: {content}" if failed else content,
        }
    if text or (role == "user" and not results):
        yield {"role": role, "content": text}
