"""What our plugin changes in vLLM. Run as `python -m vllm_plugin_checks MODEL`, in the folder of a start."""

# ruff: noqa: E402
import json
import socket
import sys

sys.modules["kernels"] = None  # That of the newer transformers, whose torch this borrows.

import psutil
import torch.distributed
from transformers import AutoTokenizer
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.logprobs import Logprob
from vllm.plugins import load_general_plugins
from vllm.reasoning.qwen3_reasoning_parser import Qwen3ReasoningParser


def listening_addresses():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torch.distributed.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=0, world_size=1)
    return sorted(
        {found.laddr.ip for found in psutil.Process().net_connections() if found.status == "LISTEN"}
    )


def text_from_logprobs(tokenizer, text):
    ids = tokenizer.encode(text, add_special_tokens=False)
    steps = [{id: Logprob(-1.0, 1, tokenizer.decode(id))} for id in ids]
    server = object.__new__(OpenAIServingChat)
    entries = server._create_chat_logprobs(
        token_ids=ids,
        top_logprobs=steps,
        tokenizer=tokenizer,
        num_output_top_logprobs=1,
        return_as_token_id=False,
    ).content
    alternatives = [entry.top_logprobs[0] for entry in entries]
    return [bytes(byte for each in part for byte in each.bytes).decode() for part in (entries, alternatives)]


load_general_plugins()
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
parser = Qwen3ReasoningParser(tokenizer, chat_template_kwargs={"enable_thinking": False})
answers = {
    "listens on": listening_addresses(),
    "logprobs": text_from_logprobs(tokenizer, "你好世界"),
    "answer": parser.extract_reasoning("Write <think> first.", None)[1],
}
print(json.dumps(answers))
