"""Small versions of the architectures of transformers, timm and diffusers, with inputs. No rule names a model."""

import functools
import importlib.util
import inspect
import itertools
import re
from collections.abc import Mapping

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import model_type_to_module_name

#: An architecture is built for the first of these that it has, and else without a head.
TASKS = """SPEECH_SEQ_2_SEQ SEQ_TO_SEQ_CAUSAL_LM MASKED_LM CAUSAL_LM CTC AUDIO_CLASSIFICATION IMAGE_CLASSIFICATION
VIDEO_CLASSIFICATION SEMANTIC_SEGMENTATION DEPTH_ESTIMATION OBJECT_DETECTION IMAGE_TEXT_TO_TEXT""".split()  # noqa: SIM905
ROWS, LENGTH, VOCABULARY, SIDE, MOST_WEIGHTS, MOST_INPUT = 2, 8, 128, 64, 40_000_000, 1_000_000

#: The ways of shrinking, in the order they are tried. "linked" changes every number that equals a width along with it.
_WIDTHS = ("small", "linked", "whole heads", "whole")
_DEPTH = r"(.*_)?(n|num)_(.*_)?(layers?|blocks)|(.*coder_)?layers|depth"
_HEADS = r"(.*_)?(n|num|attention)_(.*_)?heads?"
_WIDTH = r"(.*_)?(hidden_size|hidden_dim|d_model|n_embd|embed_dim|embedding_size|embedding_dim|emb_dim)|dim"
#: The most that a setting with such a name may be.
_LIMITS = {
    r".*vocab_size.*": VOCABULARY,
    r".*(intermediate|ffn|_ff|inner|mlp)(_.*(size|dim))?|.*lora_rank": 32,
    r"(.*_)?(n|num)_(local_|routed_)?experts": 4,
    r".*experts_per_tok.*|(moe_)?top_?k(_experts)?|moe_k": 2,
    r"n_groups?|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"max_position_embeddings|n_positions|max_seq_len": 512,
    r"(mamba_)?chunk_size": 8,
    r".*(d_state|state_size)|linear_.*_head_dim": 16,
    r".*layer_(period|interval)": 2,
    r".*layer_offset": 1,
    r"max_source_positions|num_queries": 16,
}
#: For settings that some configurations need and leave unset.
_UNSET = {"vocab_size": VOCABULARY, "pad_token_id": 0, "decoder_start_token_id": 0, "num_key_value_heads": 2}
_UNSET |= {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1}
_KNOWN_INPUTS = {"input_ids", "pixel_values", "pixel_values_videos", "input_values", "input_features"}
_RANDOM = r".*(drop|jitter|noise|spec_augment|stochastic|mask_.*_prob).*"


def names():
    found = [f"transformers/{kind}" for kind in _classes()]
    if importlib.util.find_spec("timm"):
        found += [f"timm/{family}" for family in _timm_families()]
    return found + ["diffusers/UNet2DModel", "diffusers/UNet2DConditionModel"] * bool(
        importlib.util.find_spec("diffusers")
    )


def names_for(task):
    table = getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES")
    return sorted(f"transformers/{kind}" for kind, name in _classes().items() if table.get(kind) == name)


def candidates(name):
    """Functions that each give a model and the inputs to try on it, the smallest first. Any of them may raise."""
    library, kind = name.split("/")
    if library == "transformers":
        return [lambda width=width: _transformer(kind, width) for width in _WIDTHS]
    return [lambda: (_timm if library == "timm" else _unet)(kind)]


@functools.cache
def _classes():
    """One model from each of transformers' folders. The others there are mostly its parts."""
    tables = [getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in TASKS]
    found = {}
    for table in [*tables, modeling_auto.MODEL_MAPPING_NAMES]:
        for kind, name in sorted(table.items(), key=lambda item: len(item[0])):
            name = name if isinstance(name, str) else name[0]
            found.setdefault(model_type_to_module_name(kind), (kind, name))
    return dict(found.values())


def _transformer(kind, width):
    build = getattr(transformers, _classes()[kind])
    if not _KNOWN_INPUTS & inspect.signature(build.forward).parameters.keys():
        raise TypeError("it takes neither text, images nor sound")
    config = build.config_class.from_dict(_shrunk(build.config_class().to_dict(), width))
    count = 0

    def add(module, name, parameter):
        nonlocal count
        if (count := count + parameter.numel()) > MOST_WEIGHTS:
            raise MemoryError("it is still large")

    with nn.modules.module.register_module_parameter_registration_hook(add):
        model = build(config)
    return model, _inputs(model)


def _shrunk(settings, width):
    def numbers(pattern):
        return {k: v for k, v in settings.items() if re.fullmatch(pattern, str(k)) and type(v) is int and v > 0}

    new = {key: _shrunk(value, width) if isinstance(value, dict) else value for key, value in settings.items()}
    depths, heads = numbers(_DEPTH), numbers(_HEADS)
    lists = {k: v for k, v in settings.items() if isinstance(v, list | tuple) and v}
    per_layer = {k: v for k, v in lists.items() if len(v) in depths.values() and re.search("layer|block|attn", k)}
    # One layer of each kind stays.
    kinds = [value for key, value in per_layer.items() if "type" in key and len(value) == max(depths.values())]
    kept = sorted({kind: i for i, kind in reversed(list(enumerate(map(str, zip(*kinds, strict=True)))))}.values())[:3]
    has_dense = any(settings.get(key) for key in ("first_k_dense_replace", "num_dense_layers"))
    taps = {k: v for k, v in lists.items() if k.endswith("out_indices") and "depths" not in lists}
    kept = kept if len(kept) > 1 else list(range(max([1 + (has_dense or width != "small"), *map(len, taps.values())])))
    depths = {k: v for k, v in depths.items() if "feat" not in k and v != len(lists.get("depths", ()))}
    new |= {key: min(value, len(kept)) for key, value in depths.items()}
    new |= {k: [v[i] for i in kept if i < len(v)] for k, v in per_layer.items() if len(v) in depths.values()}
    if isinstance(overrides := settings.get("per_layer_config"), dict):
        new["per_layer_config"] = {kept.index(int(i)): value for i, value in overrides.items() if int(i) in kept}
    for key, value in lists.items():
        if re.fullmatch(r".*depths|.*num_blocks|.*block_repeats|block_sizes", key) and type(value[0]) is int:
            new[key] = [min(count, 1) for count in value]
        elif key == "conv_dim":
            new[key] = [32] * len(value)
        elif key == "hidden_sizes" and width == "small" and not any(size % 32 for size in value):
            new[key] = [size // 4 for size in value]
        elif key in taps and depths:
            new[key] = list(range(len(kept)))[-len(value) :]
            new |= dict.fromkeys({"out_features", "_out_features"} & new.keys())
    for pattern, most in _LIMITS.items():
        new |= {key: min(value, most) for key, value in numbers(pattern).items()}
    ids = numbers(r".*token_(id|index)|.*_idx?")
    new |= {key: VOCABULARY - 1 - value % 50 for key, value in ids.items() if value >= VOCABULARY}
    new |= {key: [VOCABULARY - 1] for key in lists if re.fullmatch(r".*token_id|.*suppress_tokens", key)}
    new |= {"use_cache": False} if width != "small" and "use_cache" in new else {}
    new |= {k: type(v)() for k, v in settings.items() if re.fullmatch(_RANDOM, str(k)) and type(v) in (float, bool)}
    if width in _WIDTHS[:2] and type(new.get("image_size")) is int:
        patch = new["patch_size"] if type(new.get("patch_size")) is int else 0
        new["image_size"] = min(new["image_size"], 4 * patch if patch > 8 else SIDE)
    new |= {key: value for key, value in _UNSET.items() if key in new and new[key] is None}
    new |= {key: [-1] * len(value) for key, value in lists.items() if key.endswith("feature_layer")}
    new |= {"backbone": "resnet10t"} if str(new.get("backbone")).startswith("resnet") else {}
    new |= {"depth_coefficient": 0.1} if "depth_coefficient" in new else {}
    widths = {} if "depths" in lists else numbers(_WIDTH)
    if width != "whole" and heads and widths:
        most = max(heads.values())
        size = 16 if width in _WIDTHS[:2] else settings.get("head_dim") or max(widths.values()) // most
        new |= {key: 1 if value < most and re.search("key_value|kv", key) else 2 for key, value in heads.items()}
        new |= dict.fromkeys(widths, 2 * size) | ({"head_dim": size} if "head_dim" in new else {})
        new |= dict.fromkeys(numbers(r"head_dim|head_size|d_kv|d_head|kv_channels|rotary_dim"), size)
        if expansion := max(numbers(r".*expand").values(), default=0):  # The inner width of a state-space layer
            new |= dict.fromkeys(numbers(r".*d_ssm"), 2 * size * expansion)
            inner = r".+_(d_head|head_?dim)" if "num_attention_heads" in new else "head_dim"
            new |= dict.fromkeys(numbers(inner), size * expansion)
        if "qk_rope_head_dim" in settings:
            new |= {key: settings[key] for key in {"head_dim"} & new.keys()} | dict.fromkeys(heads, 2)
    elif width != "whole":
        new |= {key: min(value, 64) for key, value in widths.items()}
    if width == "linked":
        moves = {value: new[key] for key, value in widths.items()}
        new |= {key: moves.get(value, value) for key, value in numbers(".*").items() if new[key] == value}
        new |= {k: [moves.get(n, n) for n in v] for k, v in lists.items() if new[k] == v and type(v[0]) is int}
    return new


def _setting(config, names, default):
    parts = [config, *(getattr(config, key, None) for key in getattr(config, "sub_configs", ()))]
    parts.sort(key=lambda part: "vision" not in type(part).__name__.lower())
    return next((v for part in parts for name in names.split() if (v := getattr(part, name, None))), default)


def _inputs(model):
    """With labels for the model's own loss if it takes any of these, and with images or sound if it can."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    ids, mask = torch.randint(5, 30, (ROWS, LENGTH)), torch.ones(ROWS, LENGTH, dtype=torch.long)
    mask[0, -2:] = 0
    side, channels = _setting(config, "image_size", SIDE), _setting(config, "num_channels", 3)
    side = [side] * 2 if isinstance(side, int) else list(side)[-2:]
    frames, bins = _setting(config, "num_frames", 2), _setting(config, "num_mel_bins input_feat_per_channel", 80)
    text = [{"input_ids": ids, "attention_mask": mask}, {"input_ids": ids}] * ("input_ids" in takes)
    images = [(channels, SIDE, SIDE), (channels, *side), (frames, channels, *side), (channels, 224, 224)]
    images = images[:1] + images[1:] * (max(side) <= 256)
    wide = _setting(config, "feature_projection_input_dim", bins)
    shapes = {
        "pixel_values": images,
        "pixel_values_videos": images[2:3] * (not text),
        "input_values": [(1600,), (1, 3200), (_setting(config, "max_length", 32), bins)],
        "input_features": [(bins, 32), (32, wide), (32, 2 * wide), (32, 4 * wide)],
    }
    media = [{key: torch.randn(ROWS, *shape)} for key in shapes if key in takes for shape in shapes[key]]
    media = [given for given in media if all(t.numel() <= MOST_INPUT for t in given.values())]
    both = [one | other for one in text[:1] for other in media]
    if text and (token := getattr(config, "image_token_id", None)) is not None:
        rows = [torch.cat([torch.full((ROWS, count), token), ids], 1) for count in (16, 4)]
        both = [{"input_ids": row, "pixel_values": torch.randn(ROWS, channels, *side)} for row in rows]
        both *= "pixel_values" in takes and max(side) <= 256
    if "bbox" in takes:
        text = [given | {"bbox": torch.randint(50, (ROWS, LENGTH, 4)).sort().values} for given in text]
    start = {"decoder_input_ids": ids} if "decoder_input_ids" in takes else {}
    for given in [*both, *text, *media]:
        for labels in (given.get("input_ids", ids), torch.tensor([0, 1])) * ("labels" in takes):
            yield given | {"labels": labels}
        yield given | start


def _timm_families():
    import timm

    return sorted({timm.models.model_entrypoint(name).__module__.rpartition(".")[2] for name in timm.list_models()})


def _timm(family):
    import timm

    sizes = "test zepto atto femto pico nano xxs xs tiny _t _ti mini small _s base".split()  # noqa: SIM905

    def size(name):
        rank = next((rank for rank, word in enumerate(sizes) if re.search(rf"{word}(?![a-z])", name)), len(sizes))
        return rank, [int(number) for number in re.findall(r"\d+", name)][-1:], len(name)

    model = timm.create_model(min(timm.list_models(module=family), key=size), num_classes=10)
    _drop_repeats(model)
    shapes = (3, SIDE, SIDE), model.pretrained_cfg["input_size"]
    return model, ({"x": torch.randn(ROWS, *shape)} for shape in shapes)


def _drop_repeats(model):
    """Take out each block that is like one before it in the same sequence."""
    for parent in [module for module in model.modules() if type(module) in (nn.Sequential, nn.ModuleList)]:
        blocks = {key: child for key, child in parent.named_children() if len(list(child.parameters())) > 4}
        outline = {key: (type(block), [p.shape for p in block.parameters()]) for key, block in blocks.items()}
        for earlier, key in itertools.pairwise(blocks):
            if outline[key] == outline[earlier]:
                delattr(parent, key)
        if type(parent) is nn.ModuleList:
            parent._modules = {str(index): child for index, child in enumerate(parent.children())}


def _unet(kind):
    import diffusers

    is_conditioned = "Condition" in kind
    attention = "CrossAttn" if is_conditioned else "Attn"
    model = getattr(diffusers, kind)(
        in_channels=3,
        block_out_channels=(16, 32),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D", f"{attention}DownBlock2D"),
        up_block_types=(f"{attention}UpBlock2D", "UpBlock2D"),
        **{"cross_attention_dim": 16} if is_conditioned else {},
    )
    inputs = {"sample": torch.randn(ROWS, 3, 8, 8), "timestep": torch.tensor([3, 500])}
    return model, [inputs | ({"encoder_hidden_states": torch.randn(ROWS, 4, 16)} if is_conditioned else {})]


def floats_in(result):
    if isinstance(result, Mapping | list | tuple):
        return [t for item in (result.values() if isinstance(result, Mapping) else result) for t in floats_in(item)]
    return [result] if torch.is_tensor(result) and result.is_floating_point() and result.numel() else []
