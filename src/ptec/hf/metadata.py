"""The constant methods that describe a model."""

from typing import Any

from ptec.files import StrPath
from ptec.pte import reader

# ExecuTorch's runner reads these.
CHUNK_LENGTH = "get_max_seq_len"
MAX_LENGTH = "get_max_context_len"
BOS = "get_bos_id"
EOS = "get_eos_ids"
VOCABULARY = "get_vocab_size"
CACHED = "use_kv_cache"
DYNAMIC = "enable_dynamic_shape"
# These are ours.
TASK = "get_task"
CHAT_TEMPLATE = "get_chat_template"  # The Jinja text, and then the bos_token and eos_token that it refers to.
TOKENIZER_DIGEST = "get_tokenizer_sha256"
TOKENIZER_ORIGINAL = "get_tokenizer_original"  # As JSON, the parts of the tokenizer that its file has in another form.


def read(program: StrPath) -> dict[str, list[Any]]:
    """The outputs of each method that takes no inputs, as the file stores them."""
    methods = reader.read(program).methods
    return {m.name: [m.values[index] for index in m.outputs] for m in methods if not m.inputs}
