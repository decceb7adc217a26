"""llama.cpp's server with the embedded model's weights, which are converted to its file format on the spot."""

import json
import socket
import subprocess
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection

# SmolLM2 was not taught tools, and its own template has none. This one has, and shows two worked examples first.
TEMPLATE = """
{%- macro show_call(name, arguments) %}<tool_call>
{"name": "{{ name }}", "arguments": {{ arguments | tojson }}}
</tool_call>{% endmacro %}
{%- if tools %}<|im_start|>system
Tools: {% for tool in tools %}{{ tool.function.name }} {% endfor %}<|im_end|>
{% for city, degrees in [["Lima", 21], ["Rome", 15]] %}<|im_start|>user
How warm is {{ city }}?<|im_end|>
<|im_start|>assistant
{{ show_call("weather", {"city": city}) }}<|im_end|>
<|im_start|>user
It is {{ degrees }} degrees in {{ city }}.<|im_end|>
<|im_start|>assistant
{{ show_call("emit_result", {"city": city, "degrees": degrees}) }}<|im_end|>
{% endfor %}{% endif %}
{%- for message in messages if not (tools and message.role == "system") -%}
<|im_start|>{{ "user" if message.role == "tool" else message.role }}
{{ message.content or "" }}
{%- for call in message.tool_calls or [] %}{{ show_call(call.function.name, call.function.arguments) }}{% endfor -%}
<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def convert(folder, target):
    import gguf
    import numpy

    config = json.loads((folder / "config.json").read_bytes())
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    vocabulary, special = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if each in special else gguf.TokenType.NORMAL for each in tokens])
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(TEMPLATE)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    file = numpy.memmap(folder / "model.safetensors", mode="r")
    start = 8 + int.from_bytes(file[:8], "little")
    for name, entry in json.loads(bytes(file[8:start])).items():
        if name == "__metadata__":
            continue
        assert entry["dtype"] == "BF16"
        begin, end = entry["data_offsets"]
        halves = numpy.frombuffer(file[start + begin : start + end], "<u2")
        tensor = (halves.astype("<u4") << 16).view("<f4").reshape(entry["shape"])
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbouring pairs, not the two halves
            tensor = tensor.reshape(count, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        kind = gguf.GGMLQuantizationType.Q8_0 if tensor.ndim > 1 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(names.get_name(name, [".weight"]), gguf.quantize(tensor, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def serving(program, model, key):
    """The server's base URL."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --jinja --ctx-size 1024 --parallel 1 --threads 1 --api-key {key}"
    log = model.with_suffix(".log")
    with log.open("wb") as output, subprocess.Popen([program, "-m", model, *options.split()], stderr=output) as server:
        try:
            deadline = time.monotonic() + 120
            while not _is_ready(port):
                assert server.poll() is None, log.read_text(errors="replace")[-2000:]
                assert time.monotonic() < deadline, "llama-server did not get ready"
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def _is_ready(port):
    with closing(HTTPConnection("127.0.0.1", port, timeout=5)) as connection, suppress(OSError):
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False
