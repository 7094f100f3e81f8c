"""Times llama.cpp's sampling in each format. `speed.py` runs it with a Python that has gguf.

The clock is llama.cpp's own `llama-batched-bench`. That flatters it: it feeds made-up tokens in
place of drawing them, and caches one prompt for all groups. The prompt's time is charged for each.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import huggingface_hub
import safetensors.torch
import transformers
from workloads import MODEL, WORKLOADS, Workload

FORMATS = ("F32", "F16", "BF16", "Q8_0", "Q4_0")
# Each format is given the fastest of these: flash attention or not, and one cache or one each.
SETTINGS = ("--flash-attn on", "--flash-attn on --kv-unified", "--flash-attn off --kv-unified")


def write_gguf(path: Path) -> None:
    """Writes the model as GGUF, for timing only: no tokenizer, and heads are not reordered."""
    config = transformers.AutoConfig.from_pretrained(MODEL)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    tensors = safetensors.torch.load_file(
        huggingface_hub.hf_hub_download(MODEL, "model.safetensors")
    )
    for name, tensor in tensors.items():
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), tensor.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def mean_prompt_tokens(conversations: list) -> int:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    prompts = tokenizer.apply_chat_template(
        conversations, add_generation_prompt=True, return_dict=False
    )
    return round(statistics.mean(map(len, prompts)))


def output_of(*words: object) -> str:
    result = subprocess.run(list(map(str, words)), capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return result.stdout


def tokens_per_second(
    programs: Path, model: Path, settings: str, workload: Workload, prompt_tokens: int
) -> float:
    sequences = workload.prompts * workload.samples
    options = {
        "--model": model,
        "--threads": len(os.sched_getaffinity(0)),
        "--ctx-size": sequences * (prompt_tokens + workload.new_tokens),
        "-npp": prompt_tokens,
        "-ntg": workload.new_tokens,
        "-npl": sequences,
        "--output-format": "jsonl",
    }
    words = [word for option in options.items() for word in option]
    output = output_of(programs / "llama-batched-bench", "-pps", *settings.split(), *words)
    (seconds,) = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    return workload.sampled_tokens / (workload.prompts * seconds["t_pp"] + seconds["t_tg"])


def in_each_format(programs: Path, workload: Workload, gsm8k: Path) -> dict[str, float]:
    prompt_tokens = mean_prompt_tokens(workload.conversations(gsm8k))
    speeds = {}
    with tempfile.TemporaryDirectory() as scratch:
        original = Path(scratch, "original.gguf")
        model = Path(scratch, "model.gguf")
        write_gguf(original)
        for name in FORMATS:
            output_of(programs / "llama-quantize", "--pure", original, model, name)
            speeds[name] = max(
                tokens_per_second(programs, model, settings, workload, prompt_tokens)
                for settings in SETTINGS
            )
    return speeds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder of llama.cpp's programs")
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("gsm8k", type=Path)
    given = parser.parse_args()
    print(json.dumps(in_each_format(given.programs, WORKLOADS[given.workload], given.gsm8k)))
