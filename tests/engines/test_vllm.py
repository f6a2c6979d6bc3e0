import json
import subprocess
import sys
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

import pytest
import vllm

import mmproj
from tests.engines.checking import STEPS, assert_agrees, expected
from tests.engines.checkpoints import as_published
from tests.manual import ROOT, examples, run_examples
from tests.samples import photo
from tests.servers import free_port, is_listening, until
from tests.stock import WITH_LM, Stock, conversations, part, text

ON_THE_CPU = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": -1,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 384,
    "kv_cache_memory_bytes": 1 << 29,
    "enable_prefix_caching": True,
    "enable_prompt_embeds": True,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
    "worker_cls": "tests.engines.vllm_worker.Worker",
}
GREEDY = {"temperature": 0, "max_tokens": STEPS, "logprobs": 20, "ignore_eos": True}
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# Their LMs have experts, which have only compiled kernels.
NOT_RUN = ["qwen3_vl_moe", "qwen3_5_moe", "qwen4_moe", "qwen4_exp", "glm4v_moe", "glm5_next", "llama4"]
NOT_RUN += ["qwen3_omni_moe", "paligemma"]  # the last is refused
# vLLM wants room in one step for the longest video of an LM that attends both ways.
NEEDS = {name: {"max_num_batched_tokens": 2560} for name in ("gemma4_unified", "gemma4_unified-odd", "gemma4-large")}
# For these, prefix caching counts on the linear attention that `as_published` takes out.
NEEDS |= {name: {"enable_prefix_caching": False} for name in ("qwen3_5", "minicpmv4_6", "minicpmv4_7")}


@pytest.fixture
def started():
    """From a model, an engine in this process. It is taken down afterwards, to make way for the next."""
    from vllm.distributed import cleanup_dist_env_and_memory

    def start(model, store=(), **more):
        llm = vllm.LLM(**mmproj.vllm_settings(model, store=store) | ON_THE_CPU | more)
        stack.callback(llm.llm_engine.engine_core.shutdown)
        return llm

    with ExitStack() as stack:
        stack.callback(cleanup_dist_env_and_memory)
        yield start


def asking(*parts):
    return [{"role": "user", "content": [*parts, text("What is in this picture?")]}]


def assert_answers(answers, wanted):
    for answer, each in zip(answers, wanted, strict=True):
        assert_agrees(answer.token_ids, answer.logprobs, each)


def assert_result(result, wanted):
    (output,) = result.outputs
    steps = [{token: each.logprob for token, each in step.items()} for step in output.logprobs]
    assert_agrees(output.token_ids, steps, wanted)


@pytest.mark.parametrize("name", [name for name in WITH_LM if name not in NOT_RUN])
def test_every_family_generates_as_transformers_does(name, started, tmp_path):
    stock, front = as_published(name, tmp_path), mmproj.load(tmp_path, dtype="float32")
    talks = [*conversations(name), *([asking(part("video"))] if name == "smolvlm" else [])]
    prompts, wanted = [front.prepare(each) for each in talks], [expected(stock, each) for each in talks]
    llm = started(tmp_path, **NEEDS.get(name, {}))
    has_no_tower = name.startswith("gemma4_unified")
    assert has_no_tower or llm.apply_model(lambda model: "StageMissingLayer" in repr(model)) == [True]
    assert_answers(mmproj.generate(llm, prompts, **GREEDY), wanted)
    assert_answers(mmproj.generate(llm, prompts[::-1], **GREEDY), wanted[::-1])  # now from its caches

    if name == "qwen4":  # vLLM refuses its embeddings as media, while the tower is off
        return
    # The forms for an engine without the connector are right, or are refused.
    sampling = vllm.SamplingParams(**GREEDY)
    with suppress(mmproj.PromptError):
        assert_result(llm.generate(prompts[1].for_vllm(), sampling)[0], wanted[1])
    with suppress(mmproj.PromptError):
        messages, tokenizer = front.for_vllm_chat(talks[1]), stock.processor.tokenizer
        # The chat API never adds the tokenizer's opening token, as transformers does where a template has none.
        start = "{{ bos_token }}" * (int(prompts[1].input_ids[0]) == tokenizer.bos_token_id)
        assert_result(llm.chat(messages, sampling, chat_template=start + stock.processor.chat_template)[0], wanted[1])


def test_smolvlm_on_real_weights(started):
    stock, front = (
        Stock(SMOLVLM, do_image_splitting=False),
        mmproj.load(SMOLVLM, dtype="float32", do_image_splitting=False),
    )
    talk = asking({"type": "image", "image": photo(400, 400)})
    answer = mmproj.generate(started(SMOLVLM), front.prepare(talk), **GREEDY | {"max_tokens": 12})
    wanted = expected(stock, talk, 12)
    assert_answers([answer], [wanted])
    assert answer.text == stock.processor.decode(wanted[0], skip_special_tokens=True)


@contextmanager
def served(model, store, folder):
    """`vllm serve`, on the settings that the command prints."""
    command = [sys.executable, "-m", "mmproj", "vllm", model, "--store", store]
    settings = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    (folder / "vllm.yaml").write_text(json.dumps(settings | ON_THE_CPU))
    port = free_port()
    flags = ["--config", folder / "vllm.yaml", "--host", "127.0.0.1", "--port", str(port), "--api-key", "secret"]
    with subprocess.Popen([Path(sys.executable).with_name("vllm"), "serve", *flags]) as server:
        try:
            until(lambda: server.poll() is not None or is_listening(port), seconds=400)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


@pytest.mark.parametrize("where", ["in the process", "on a server"])
def test_questions_about_a_store_are_answered_and_a_bad_item_fails_alone(where, started, tmp_path):
    model, store, elsewhere = tmp_path / "model", tmp_path / "store", tmp_path / "elsewhere"
    stock, front = as_published("qwen3_vl", model), mmproj.load(model, dtype="float32")
    pictures = {str(number): photo(64, 96, scene) for number, scene in enumerate(["astronaut", "coffee", "chelsea"])}
    mmproj.embed(front, pictures, store)
    mmproj.embed(front, {"0": photo(64, 96, "rocket")}, elsewhere)

    talks = [asking({"type": "image", "image": each}) for each in pictures.values()] + [asking(part("video"))]
    good = [front.prepare(asking(mmproj.open_store(store).outline(key))) for key in pictures] + [
        front.prepare(talks[3])
    ]
    missing = front.prepare(asking(mmproj.open_store(elsewhere).outline("0")))
    (item,) = good[3].items
    foreign = replace(good[3], items=(item._replace(embedding=replace(item.embedding, fingerprint="another")),))
    is_remote = where == "on a server"
    with served(model, store, tmp_path) if is_remote else nullcontext(started(model, store)) as engine:
        how = GREEDY | ({"token": "secret"} if is_remote else {})
        *failed, first, second, third, film = mmproj.generate(
            engine, [missing, foreign, *good], return_exceptions=True, **how
        )
        assert [type(each) for each in failed] == [mmproj.PromptError] * 2
        assert_answers([first, second, third, film], [expected(stock, talk) for talk in talks])
        with pytest.raises(mmproj.PromptError, match=r"prompt 1: .* missing from its stores"):
            mmproj.generate(engine, [good[0], missing], **how)
        assert mmproj.generate(engine, good[0], **how).token_ids == first.token_ids
        with pytest.raises(mmproj.PromptError, match="max_tokens"):
            mmproj.generate(engine, good[0], **how | {"max_tokens": -1})


@pytest.mark.hub
def test_the_manuals_examples_run(started, tmp_path, monkeypatch, capsys):
    """One engine stands for the one in the process, and for the server."""
    mmproj.embed(SMOLVLM, [ROOT / "examples/harbour.png"], tmp_path / "store", do_image_splitting=False)
    llm = started(SMOLVLM, tmp_path / "store")
    monkeypatch.setattr(vllm, "LLM", lambda **settings: llm)
    blocks = [block.replace('"http://127.0.0.1:8000"', "llm") for block in examples("docs/serving.md")[:2]]
    (answer,) = run_examples(blocks, tmp_path, monkeypatch)["answers"].values()
    assert "boat" in capsys.readouterr().out.lower() and answer.text
