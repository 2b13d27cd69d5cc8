"""Small models of transformers: mixtures of experts in training, and `generate`."""

import copy
import warnings

import pytest
import torch
import transformers
from poptorch_models import Apply, assert_same_state
from torch.testing import assert_close

import abele
import poptorch

SIZES = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
DECODER = SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3, "eos_token_id": None}
SOURCE = {"vocab_size": 50, "d_model": 16, "decoder_start_token_id": 0, "pad_token_id": 0, "eos_token_id": None}
CONFIGS = {
    "gpt2": {"vocab_size": 50, "n_embd": 16, "n_layer": 2, "n_head": 2, "initializer_range": 0.3, "eos_token_id": None},
    "llama": DECODER,
    "mistral": DECODER | {"sliding_window": 4},
    "mixtral": DECODER | {"num_local_experts": 4},
    "t5": SOURCE | {"d_kv": 4, "d_ff": 32, "num_layers": 2, "num_heads": 2, "initializer_factor": 3.0},
}


def build(name):
    kind = transformers.AutoModelForSeq2SeqLM if name == "t5" else transformers.AutoModelForCausalLM
    return kind.from_config(transformers.AutoConfig.for_model(name, **CONFIGS[name])).eval()


def prompt(length, rows=2):
    mask = torch.ones(rows, length, dtype=torch.long)
    mask[0, :2] = 0
    return {"input_ids": torch.randint(1, 50, (rows, length)), "attention_mask": mask, "pad_token_id": 0}


@pytest.mark.parametrize("backend", ["replay", "native"])
def test_a_mixture_of_experts_trains_compiled(backend):
    model = Apply(lambda m, ids: m.inner(ids, labels=ids, use_cache=False).loss, inner=build("mixtral").train())
    twin = copy.deepcopy(model)
    optimizer, own = (torch.optim.SGD(module.parameters(), lr=0.1) for module in (model, twin))
    trainer = abele.configure(poptorch.trainingModel(model, optimizer=optimizer), backend=backend)
    for ids in torch.randint(50, (3, 2, 3)):
        (loss := twin(ids)).backward()
        own.step(), own.zero_grad()
        assert_close(trainer(ids), loss)
    assert abele.report(trainer).backend == backend
    assert backend == "replay" or not abele.report(trainer).outside_native
    assert_same_state(model, twin, atol=1e-5, rtol=1e-4)


@pytest.mark.filterwarnings("error:generate runs")
@pytest.mark.parametrize(("name", "backend"), [*((name, "replay") for name in CONFIGS), ("gpt2", "native")])
def test_generate_gives_eager_tokens(name, backend):
    model = build(name)
    runner = abele.configure(poptorch.inferenceModel(model), backend=backend)
    for length, how in ((5, {}), (9, {"do_sample": True}), (6, {"num_beams": 3})):
        inputs, results = prompt(length) | how | {"max_new_tokens": 8}, []
        for generate in (runner.generate, model.generate):
            torch.manual_seed(0)
            results.append(generate(**inputs, return_dict_in_generate=True, output_logits=True))
        ours, theirs = results
        assert_close((ours.sequences, ours.logits), (theirs.sequences, theirs.logits), atol=1e-4, rtol=1e-4)
        assert_close(*([layer[:2] for layer in result.cache] for result in results), atol=1e-4, rtol=1e-4)
        assert abele.report(runner).backend == backend


@pytest.mark.filterwarnings("error:generate runs")
def test_generate_follows_the_weights_and_outgrows_its_cache():
    model, inputs = build("llama"), prompt(250) | {"max_length": 262}
    runner = poptorch.inferenceModel(model)
    for _ in range(2):
        assert_close(runner.generate(**inputs), model.generate(**inputs))
        model.lm_head.weight.data.normal_()


def test_what_cannot_be_compiled_says_so():
    model, inputs = build("gpt2"), prompt(4) | {"max_new_tokens": 3}
    for how in ({"use_cache": False}, {"output_hidden_states": True, "return_dict_in_generate": True}):
        with pytest.warns(UserWarning, match="generate runs this model in plain PyTorch, since"):
            ours = poptorch.inferenceModel(model).generate(**inputs, **how)
        assert_close(ours[0], model.generate(**inputs, **how)[0])


def test_a_model_that_a_fixed_cache_would_change_stays_in_pytorch():
    model, inputs = build("gpt2"), prompt(4) | {"max_new_tokens": 4}

    def by_cache_size(module, args, kwargs, output):
        keys = kwargs["cache"].layers[0].keys
        return output[0] + keys.shape[2] * torch.arange(16.0), *output[1:]

    model.transformer.h[0].attn.register_forward_hook(by_cache_size, with_kwargs=True)
    with warnings.catch_warnings(record=True) as caught:
        assert_close(poptorch.inferenceModel(model).generate(**inputs), model.generate(**inputs))
    assert "does not give the same logits" in str(caught[-1].message)


@pytest.mark.filterwarnings("error:generate runs")
@pytest.mark.parametrize(("name", "backend"), [("gpt2", "native"), ("mistral", "replay"), ("t5", "replay")])
def test_prompts_of_many_lengths_share_programs_and_stay_out_of_pytorch(name, backend):
    model = build(name)
    runner = abele.configure(poptorch.inferenceModel(model), backend=backend)
    runner.generate(**prompt(40), max_new_tokens=2)
    for length in (33, 50, 64):
        inputs = prompt(length) | {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
        calls = abele.report(runner).calls
        assert_close(runner.generate(**inputs).logits, model.generate(**inputs).logits, atol=1e-4, rtol=1e-4)
        assert abele.report(runner).calls - calls == (3 if name == "t5" else 4)
    assert len(runner._abele_engine().variants) == 2 and abele.report(runner).backend == backend


@pytest.mark.filterwarnings("error:generate runs")
@pytest.mark.parametrize("name", ["llama", "mistral"])
@pytest.mark.parametrize("kind", ["StaticCache", "DynamicCache"])
def test_a_conversation_goes_on_in_the_callers_cache(name, kind):
    model, turns = build(name), torch.randint(1, 50, (3, 2, 5))
    runner, results = poptorch.inferenceModel(model), []
    for generate in (runner.generate, model.generate):
        cache = getattr(transformers, kind)(config=model.config, **{"max_cache_len": 30} if "Static" in kind else {})
        ids = turns[0, :, :0]
        for turn in turns:
            ids = torch.cat([ids, turn], 1)
            ids = generate(ids, attention_mask=torch.ones_like(ids), cache=cache, max_new_tokens=3)
        results.append((ids, [(layer.keys, layer.values, int(layer.get_seq_length())) for layer in cache.layers]))
    assert_close(*results, atol=1e-4, rtol=1e-4)
    assert abele.report(runner).calls == 9


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("is_kept", [False, True])
def test_a_static_cache_is_updated_in_place(is_kept, backend):
    model = build("llama")
    cache, own = (transformers.StaticCache(model.config, 16) for _ in range(2))
    keeper = Apply(lambda m, ids: m.inner(ids, cache=m.cache), inner=model)
    keeper.cache = cache
    runner = abele.configure(poptorch.inferenceModel(keeper if is_kept else model), shapes=2)
    for _ in range(2):
        for length in (4, 1, 1, 1):
            ids, keys = torch.randint(50, (2, length)), cache.layers[0].keys
            result = runner(ids) if is_kept else runner(ids, cache=cache)
            with torch.no_grad():
                assert_close(result.logits, model(ids, cache=own).logits, atol=1e-4, rtol=1e-4)
            assert (is_kept or result.cache is cache) and (keys is None or keys is cache.layers[0].keys)
        assert_close(cache.layers[1].values, own.layers[1].values, atol=1e-4, rtol=1e-4)
        assert cache.get_seq_length() == 7 and abele.report(runner).backend == backend
        cache.reset(), own.reset()


def test_a_layer_that_keeps_its_sizes_in_buffers(tmp_path):
    layer = transformers.models.encodec.modeling_encodec.EncodecConv1d(transformers.EncodecConfig(), 2, 3, 4, stride=2)
    runner, x = poptorch.inferenceModel(layer), torch.randn(1, 2, 9)
    assert_close(runner(x), layer(x))
    assert abele.report(runner).backend != "python"
    layer.conv.bias.data += 1
    runner.copyWeightsToDevice()
    assert_close(runner(x), layer(x))
