"""The name and shape of every tensor that a published checkpoint holds."""


def _swiglu(name, hidden, width):
    return {
        f"{name}.gate_proj.weight": (width, hidden),
        f"{name}.up_proj.weight": (width, hidden),
        f"{name}.down_proj.weight": (hidden, width),
    }


def _under(prefix, shapes):
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _norms(config, suffix=""):
    return {f"{part}_layernorm{suffix}.weight": (config["hidden_size"],) for part in ("input", "post_attention")}


def _latent_attention(config):
    hidden, heads, q_rank, latent = (
        config[key] for key in ("hidden_size", "num_attention_heads", "q_lora_rank", "kv_lora_rank")
    )
    nope, rope, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    shapes = {
        "kv_a_proj_with_mqa.weight": (latent + rope, hidden),
        "kv_a_layernorm.weight": (latent,),
        "kv_b_proj.weight": (heads * (nope + value), latent),
        "o_proj.weight": (hidden, heads * value),
    }
    if q_rank:
        shapes["q_a_proj.weight"] = (q_rank, hidden)
        shapes["q_a_layernorm.weight"] = (q_rank,)
        shapes["q_b_proj.weight"] = (heads * (nope + rope), q_rank)
    else:
        shapes["q_proj.weight"] = (heads * (nope + rope), hidden)
    if config.get("model_type") == "kimi_k2":
        shapes["rotary_emb.inv_freq"] = (56,)  # stale, as published
    return shapes


def _grouped_attention(config):
    hidden, heads, kv_heads = config["hidden_size"], config["num_attention_heads"], config["num_key_value_heads"]
    head = config.get("head_dim", hidden // heads)
    shapes = {f"{part}_proj.weight": (kv_heads * head, hidden) for part in "kv"}
    shapes |= {"q_proj.weight": (heads * head, hidden), "o_proj.weight": (hidden, heads * head)}
    if config.get("use_qk_norm"):
        shapes |= {"q_norm.weight": (heads, head), "k_norm.weight": (kv_heads, head)}
    return shapes


def _deepseek_layer(config, index):
    hidden, attention = config["hidden_size"], _latent_attention if "kv_lora_rank" in config else _grouped_attention
    shapes = _norms(config) | _under("self_attn", attention(config))
    if index < config["first_k_dense_replace"]:
        return shapes | _swiglu("mlp", hidden, config["intermediate_size"])

    experts, width = config["n_routed_experts"], config["moe_intermediate_size"]
    shapes["mlp.gate.weight"] = (experts, hidden)
    if config.get("topk_method") == "noaux_tc":
        shapes["mlp.gate.e_score_correction_bias"] = (experts,)
    if config["model_type"] == "mistral4":
        shapes["mlp.experts.gate_up_proj"] = (experts, 2 * width, hidden)
        shapes["mlp.experts.down_proj"] = (experts, hidden, width)
    else:
        for expert in range(experts):
            shapes |= _swiglu(f"mlp.experts.{expert}", hidden, width)
    shapes |= _swiglu("mlp.shared_experts", hidden, config["n_shared_experts"] * width)
    if index >= config["num_hidden_layers"]:  # MTP
        shapes |= {f"{name}.weight": (hidden,) for name in ("enorm", "hnorm", "shared_head.norm")}
        shapes |= {f"{name}.weight": (config["vocab_size"], hidden) for name in ("embed_tokens", "shared_head.head")}
        shapes["eh_proj.weight"] = (hidden, 2 * hidden)
    return shapes


def _llama_layer(config, index):
    hidden, width = config["hidden_size"], config["intermediate_size"]
    shapes = _norms(config) | _under("self_attn", _grouped_attention(config))
    if config["model_type"] == "cohere":
        del shapes["post_attention_layernorm.weight"]
    if not (experts := config.get("num_local_experts")):
        return shapes | _swiglu("mlp", hidden, width)
    return shapes | {
        "block_sparse_moe.router.layer.weight": (experts, hidden),
        "block_sparse_moe.input_linear.weight": (experts, 2 * width, hidden),
        "block_sparse_moe.output_linear.weight": (experts, hidden, width),
    }


def _longcat(config):
    hidden, experts, layer = config["hidden_size"], config["n_routed_experts"], {}
    for half in (0, 1):
        layer |= _norms(config, f".{half}") | _under(f"self_attn.{half}", _latent_attention(config))
        layer |= _swiglu(f"mlps.{half}", hidden, config["ffn_hidden_size"])
    choices = experts + config["zero_expert_num"]
    layer |= {"mlp.router.classifier.weight": (choices, hidden), "mlp.router.e_score_correction_bias": (choices,)}
    for expert in range(experts):
        layer |= _swiglu(f"mlp.experts.{expert}", hidden, config["expert_ffn_hidden_size"])
    table = config["vocab_size"], hidden
    shapes = {"model.embed_tokens.weight": table, "model.norm.weight": (hidden,), "lm_head.weight": table}
    for index in range(config["num_layers"]):
        shapes |= _under(f"model.layers.{index}", layer)
    return shapes | {"model.mtp.embed_tokens.weight": table}  # one of the draft layer's tensors


def _chatglm(config):
    hidden, heads, head, width = (
        config[key] for key in ("hidden_size", "num_attention_heads", "kv_channels", "ffn_hidden_size")
    )
    qkv, table = (heads + 2 * config["multi_query_group_num"]) * head, (config["padded_vocab_size"], hidden)
    layer = _norms(config) | {
        "self_attention.query_key_value.weight": (qkv, hidden),
        "self_attention.query_key_value.bias": (qkv,),
        "self_attention.dense.weight": (hidden, heads * head),
        "mlp.dense_h_to_4h.weight": (2 * width, hidden),
        "mlp.dense_4h_to_h.weight": (hidden, width),
    }
    shapes = {"embedding.word_embeddings.weight": table, "output_layer.weight": table}
    shapes |= {"encoder.final_layernorm.weight": (hidden,), "rotary_pos_emb.inv_freq": (head // 4,)}
    for index in range(config["num_layers"]):
        shapes |= _under(f"encoder.layers.{index}", layer)
    return _under("transformer", shapes)


def _dbrx(config):
    hidden, experts = config["d_model"], config["ffn_config"]["moe_num_experts"]
    kv, table = config["attn_config"]["kv_n_heads"] * hidden // config["n_heads"], (config["vocab_size"], hidden)
    layer = {f"norm_attn_norm.norm_{which}.weight": (hidden,) for which in (1, 2)} | {
        "norm_attn_norm.attn.Wqkv.weight": (hidden + 2 * kv, hidden),
        "norm_attn_norm.attn.out_proj.weight": (hidden, hidden),
        "ffn.router.layer.weight": (experts, hidden),
    }
    for matrix in ("w1", "v1", "w2"):
        layer[f"ffn.experts.mlp.{matrix}"] = experts * config["ffn_config"]["ffn_hidden_size"], hidden
    shapes = {"transformer.wte.weight": table, "transformer.norm_f.weight": (hidden,), "lm_head.weight": table}
    for index in range(config["n_layers"]):
        shapes |= _under(f"transformer.blocks.{index}", layer)
    return shapes


def published_shapes(config):
    if text := config.get("text_config"):  # with one of the vision tower's tensors
        vision = {"vision_tower.encoder.blocks.0.norm0.weight": (config["vision_config"].get("hidden_size", 32),)}
        return _under("language_model", published_shapes({"architectures": [None]} | text)) | vision
    own_names = {"LongcatFlashForCausalLM": _longcat, "ChatGLMModel": _chatglm, "DbrxForCausalLM": _dbrx}
    if family := own_names.get(config["architectures"][0]):
        return family(config)
    hidden, layer = config["hidden_size"], _deepseek_layer if "n_routed_experts" in config else _llama_layer
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    if not config.get("tie_word_embeddings", config["model_type"] == "cohere"):
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"] + config.get("num_nextn_predict_layers", 0)):
        shapes |= _under(f"model.layers.{index}", layer(config, index))
    return shapes
