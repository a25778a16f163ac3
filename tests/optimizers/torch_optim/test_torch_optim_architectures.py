"""Routes and shapes on real architectures of `transformers` and PEFT, built small from their configs.

What a weight is, is found from the model's behaviour, not from its names. The output layer is the last product before
the logits. A part of a fused weight is right if setting it to zero takes the gradient away from another whole part.
"""

import re

import pytest
import torch
from torch import nn

from optimizers import Muon, NewtonMuon, RecipeError

pytestmark = pytest.mark.long

WIDTH, INNER, WORDS = 32, 40, 67
SIZES = {"vocab_size": WORDS, "hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 4}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
MLP = {"intermediate_size": INNER}
GQA = {**MLP, "num_key_value_heads": 2, "head_dim": 8}
MOE = {**GQA, "num_local_experts": 3, "num_experts_per_tok": 2}
QWEN_MOE = {**GQA, "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": INNER}
SEQ2SEQ = {"decoder_layers": 1, "decoder_attention_heads": 4, "encoder_ffn_dim": INNER, "decoder_ffn_dim": INNER}
DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 4}
DELTA_NET |= {"linear_value_head_dim": 6, "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
DBRX = {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8}, "d_model": WIDTH}
DBRX |= {"ffn_config": {"ffn_hidden_size": INNER, "moe_num_experts": 3, "hidden_size": WIDTH}}
IMAGES = {"num_labels": 5, "image_size": 16, "patch_size": 4}
STAGES = {"num_labels": 5, "hidden_sizes": [8, 16], "depths": [1, 1]}
THIRDS, GROUPED = "3 of 32×32", "32×32 and 2 of 16×32"
EXPERTS = {"gate_up_proj": "6 of 40×32", "experts.down_proj": "3 of 32×40"}
TRANSPOSED = {"gate_up_proj": "6 of 40×32, transposed", "experts.down_proj": "3 of 32×40, transposed"}

# The class, its settings, and the matrices of each parameter that is not simply one.
MODELS = {
    "llama": ("LlamaForCausalLM", GQA, {}),
    "mistral": ("MistralForCausalLM", GQA, {}),
    "qwen3": ("Qwen3ForCausalLM", GQA, {}),
    "gemma2": ("Gemma2ForCausalLM", GQA, {}),
    "opt": ("OPTForCausalLM", {"ffn_dim": INNER, "word_embed_proj_dim": 16}, {}),
    "gptj": ("GPTJForCausalLM", {"rotary_dim": 4}, {}),
    "gpt2": ("GPT2LMHeadModel", {}, {"c_attn": f"{THIRDS}, transposed", "c_": r"\d+×\d+, transposed"}),
    "phi3": ("Phi3ForCausalLM", GQA, {"qkv_proj": GROUPED, "gate_up_proj": "2 of 40×32"}),
    "glm": ("GlmForCausalLM", GQA, {"gate_up_proj": "2 of 40×32"}),
    "gpt-neox": ("GPTNeoXForCausalLM", MLP, {"query_key_value": THIRDS}),
    "bloom": ("BloomForCausalLM", {}, {"query_key_value": THIRDS}),
    "persimmon": ("PersimmonForCausalLM", {**MLP, "qk_layernorm": False}, {"query_key_value": THIRDS}),
    "codegen": ("CodeGenForCausalLM", {"rotary_dim": 4}, {"qkv_proj": THIRDS}),
    "mpt": ("MptForCausalLM", {}, {"Wqkv": THIRDS}),
    "falcon": ("FalconForCausalLM", {}, {"query_key_value": "32×32 and 2 of 8×32"}),
    "falcon-rw": ("FalconForCausalLM", {"multi_query": False}, {"query_key_value": THIRDS}),
    "falcon-40b": (
        "FalconForCausalLM",
        {"new_decoder_architecture": True, "num_kv_heads": 2},
        {"query_key_value": GROUPED},
    ),
    "bigcode": ("GPTBigCodeForCausalLM", {}, {"c_attn": "32×32 and 2 of 8×32"}),
    "bigcode-mha": ("GPTBigCodeForCausalLM", {"multi_query": False}, {"c_attn": THIRDS}),
    "mixtral": ("MixtralForCausalLM", MOE, EXPERTS),
    "qwen3-moe": ("Qwen3MoeForCausalLM", QWEN_MOE, EXPERTS),
    "granite-moe": ("GraniteMoeForCausalLM", MOE, EXPERTS),
    "gpt-oss": ("GptOssForCausalLM", MOE, TRANSPOSED),
    "llama4": ("Llama4ForCausalLM", {**MOE, "num_experts_per_tok": 1}, TRANSPOSED),
    "dbrx": ("DbrxForCausalLM", DBRX, {"Wqkv": GROUPED, "w2": "3 of 32×40, transposed", "mlp.": "3 of 40×32"}),
    "qwen3-next": (
        "Qwen3NextForCausalLM",
        {**QWEN_MOE, **DELTA_NET, "shared_expert_intermediate_size": INNER},
        {"in_proj_qkvz": "2 of 8×32 and 2 of 24×32", "conv1d": "40 of 1×4", **EXPERTS},
    ),
    "mamba": ("MambaForCausalLM", {"state_size": 4}, {"conv1d": "64 of 1×4"}),
    "musicgen": ("MusicgenForCausalLM", {"ffn_dim": INNER, "num_codebooks": 2}, {}),
    "bert": ("BertForMaskedLM", MLP, {}),
    "roberta": ("RobertaForSequenceClassification", {**MLP, "num_labels": 5}, {}),
    "distilbert": ("DistilBertForQuestionAnswering", {"hidden_dim": INNER}, {}),
    "deberta": ("DebertaForMaskedLM", MLP, {"in_proj": THIRDS}),
    "modernbert": (
        "ModernBertForMaskedLM",
        {**MLP, "cls_token_id": 1, "sep_token_id": 2},
        {"Wqkv": THIRDS, "Wi": "2 of 40×32"},
    ),
    "t5": ("T5ForConditionalGeneration", {"d_kv": 8, "d_ff": INNER, "num_decoder_layers": 1}, {}),
    "bart": ("BartForConditionalGeneration", SEQ2SEQ, {}),
    "vit": ("ViTForImageClassification", {**MLP, **IMAGES}, {}),
    "swin": (
        "SwinForImageClassification",
        {**IMAGES, "embed_dim": 8, "depths": [1, 1], "num_heads": [2, 2], "window_size": 2},
        {},
    ),
    "resnet": ("ResNetForImageClassification", {**STAGES, "embedding_size": 8}, {}),
    "convnext": ("ConvNextForImageClassification", {**STAGES, "num_stages": 2}, {"dwconv": r"\d+ of 1×49"}),
}
ROUTES = {"gpt-oss": {"*.gate_up_proj": {"split": (1, 1)}}, "llama4": {"*.gate_up_proj": {"split": 2}}}
BARE_TABLES = ("cls_token", "position_embeddings", "relative_position_bias_table", "A_log", "_bias")
# These are used without a call, or by a layer that returns more than the product.
UNSEEN = {"mamba": ["conv1d", "dt_proj"], "qwen3-next": ["conv1d"], "llama4": ["router"]}


def build(name):
    import transformers as hf

    kind, settings, _ = MODELS[name]
    kind, is_vision = getattr(hf, kind), "Image" in kind
    config = hf.MusicgenDecoderConfig if name == "musicgen" else kind.config_class
    torch.manual_seed(0)
    model = kind(config(**({} if name in ("swin", "resnet", "convnext") else SIZES) | settings)).eval()
    for key, parameter in model.named_parameters():
        if key.endswith("bias"):
            parameter.data.zero_()
        elif parameter.ndim > 1:
            parameter.data.normal_(std=0.2)
    inputs = {"input_ids": torch.randint(3, WORDS, (4, 12))}
    inputs |= {"decoder_input_ids": inputs["input_ids"]} if name in ("t5", "bart") else {}
    return model, {"pixel_values": torch.randn(4, 3, 16, 16)} if is_vision else inputs


def backpropagate(model, inputs):
    model.zero_grad()
    logits = model(**inputs)[0]
    (logits * torch.randn_like(logits)).sum().backward()
    return logits


def last_weights(logits):
    """The matrices from which autograd reaches the logits through no other product."""
    found, waiting, seen = set(), [(logits.grad_fn, 0)], set()
    while waiting:
        node, products = item = waiting.pop()
        if node is None or item in seen:
            continue
        seen.add(item)
        products += bool(re.match("(Add)?[Mm]m", node.name()))
        if hasattr(node, "variable") and node.variable.ndim > 1:
            found.add(node.variable)
        if products == 0:
            waiting += [(child, products) for child, _ in node.next_functions]
        elif "mm" in node.name().lower():
            waiting.append((node.next_functions[-1][0], products))  # the weight, not the input
        else:
            waiting += [(child, products) for child, _ in node.next_functions]
    return found


@pytest.mark.parametrize("name", MODELS)
def test_routes_shapes_and_covariances(name, recwarn):
    model, inputs = build(name)
    optimizer = NewtonMuon(model, period=1, routes=ROUTES.get(name))
    tables = {layer.weight for layer in model.modules() if isinstance(layer, nn.Embedding)}
    tables |= last_weights(backpropagate(model, inputs))
    optimizer.step()
    shown = dict(re.findall(r"    (\S+): (.*)", repr(optimizer)))
    for key, parameter in model.named_parameters():
        if parameter.ndim < 2 or parameter in tables or key.endswith(BARE_TABLES):
            assert shown[key].startswith("AdamW"), key
            continue
        plain = f"{len(parameter)}×{parameter[0].numel()}"
        shapes = next((shapes for part, shapes in MODELS[name][2].items() if part in key), plain)
        is_seen = not any(part in key for part in UNSEEN.get(name, ()))
        assert re.fullmatch(f"NewtonMuon, {shapes}" + ", as plain Muon" * (not is_seen), shown[key]), (key, shown[key])
        assert parameter.isfinite().all()


@pytest.mark.parametrize(
    "name", [name for name in MODELS if re.search("qkv|attn|query|gate|in_proj", str(MODELS[name][2]))]
)
def test_the_parts_of_a_fused_weight_are_those_that_the_model_uses(name):
    model, inputs = build(name)
    optimizer = Muon(model, routes=ROUTES.get(name))
    for group in (group for group in optimizer.param_groups if not group["adamw"]):
        for weight, matrices in optimizer.read_group(group, optimizer.places(), optimizer.names()).items():
            count = len(matrices.sizes)
            if count == 1:
                continue
            stacks = matrices.split(torch.arange(weight.numel()))
            parts = stacks[0].view(-1, count, *stacks[0].shape[1:]).unbind(1) if matrices.is_even else stacks
            before, cut_off = weight.detach().clone(), []
            for part in parts:
                weight.data.view(-1)[part] = 0
                backpropagate(model, inputs)
                others = (other for other in parts if other is not part)
                cut_off.append(any(not weight.grad.view(-1)[other].any() for other in others))
                weight.data.copy_(before)
            # gpt-oss adds 1 to `up`, and Qwen3-Next divides q and k by their norms, so there one part is enough.
            assert any(cut_off) if name in ("gpt-oss", "qwen3-next") else all(cut_off), optimizer.names()[weight]


@pytest.mark.parametrize("name", ROUTES)
def test_fused_experts_that_are_stored_transposed_need_their_split(name):
    with pytest.raises(RecipeError, match=r"gate_up_proj is \[count, in, out\] .* split=2"):
        Muon(build(name)[0])


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_each_expert_has_the_covariance_of_its_own_tokens(implementation):
    model, inputs = build("mixtral")
    model.config._experts_implementation, experts, seen = implementation, model.model.layers[0].mlp.experts, []
    experts.register_forward_pre_hook(lambda _, args: seen.extend(args))
    optimizer, fused = NewtonMuon(model, period=1, beta=0, lr=0), experts.gate_up_proj
    backpropagate(model, inputs)
    optimizer.step()
    for at in range(3):
        z = seen[0].detach()[(seen[1] == at).any(1)]
        gate, up = (z @ fused[at].detach().T).chunk(2, 1)
        for weight, rows in ((fused, z), (experts.down_proj, nn.functional.silu(gate) * up)):
            torch.testing.assert_close(optimizer.state[weight]["covariance"].chunk(3)[at], rows.T @ rows / len(rows))


def test_adapters_follow_the_layers_that_they_adapt():
    import peft

    targets = ["query_key_value", "dense", "embed_in", "lm_head", "embed_out"]
    model, inputs = build("gpt-neox")
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets, use_dora=True))
    optimizer = NewtonMuon(model, paper=True, period=1)
    backpropagate(model, inputs)
    optimizer.step()
    hidden = re.findall(r"\.(\w+\.lora_.)\S*: NewtonMuon, (.*)", repr(optimizer))
    assert hidden == [
        ("query_key_value.lora_A", "4×32"),
        ("query_key_value.lora_B", "3 of 32×4"),
        ("dense.lora_A", "4×32"),
        ("dense.lora_B", "32×4"),
    ]
    model = peft.get_peft_model(build("roberta")[0], peft.LoraConfig(task_type="SEQ_CLS", target_modules=["value"]))
    assert re.findall(r"modules_to_save\.default\.(\w+)\.weight: (\w+)", repr(Muon(model))) == [
        ("dense", "Muon"),
        ("out_proj", "AdamW"),
    ]
