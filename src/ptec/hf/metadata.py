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
CACHE = "get_cache"  # What keys and values are stored as.
TOKENIZER_DIGEST = "get_tokenizer_sha256"
TOKENIZER_ORIGINAL = "get_tokenizer_original"  # As JSON, the parts of the tokenizer that its file has in another form.
TOKENIZER_CONFIG_DIGEST = "get_tokenizer_config_sha256"
TOKENIZER_FILES = "get_tokenizer_files"  # As JSON, those of a tokenizer that no tokenizer.json can express.
PROCESSOR = "get_processor"  # Its preprocessor_config.json.
MAX_BATCH = "get_max_batch"
MIN_LENGTH = "get_min_seq_len"
PAD = "get_pad_id"
MASK = "get_mask_id"
LABELS = "get_labels"
HEAD = "get_head"  # What a text model labels: "sequence", "tokens", "answer" or "none".
USES_TOKEN_TYPES = "use_token_types"  # Only if false: the tokenizer gives none, so that input is zeros.
ACTIVATION = "get_activation"  # From logits to scores: "softmax", "sigmoid" or "none".
PROMPT = "get_prompt"  # What goes before each text that is embedded.
IMAGE_TOKEN = "get_image_token_id"
PROCESSOR_FILES = "get_processor_files"  # As JSON, those of a processor of images and text, but for its tokenizer.
IMAGE_SIZE = "get_image_size"
MIN_SIDE = "get_min_image_side"
SIDE_STEP = "get_image_side_step"
IMAGE_SCALE = "get_image_scale"
IMAGE_MEAN = "get_image_mean"
IMAGE_STD = "get_image_std"
LOGIT_SCALE = "get_logit_scale"
LOGIT_BIAS = "get_logit_bias"
SAMPLE_RATE = "get_sample_rate"
NORMALIZES_SAMPLES = "normalize_samples"
MIN_SAMPLES = "get_min_samples"
MAX_SAMPLES = "get_max_samples"
BLANK = "get_blank_id"
CHARACTERS = "get_characters"
DECODER_START = "get_decoder_start_id"
NO_TIMESTAMPS = "get_no_timestamps_id"  # The tokens after it are times.
GENERATION = "get_generation_config"  # As JSON, the settings that the decoder leaves to its caller.


def read(program: StrPath) -> dict[str, list[Any]]:
    """The outputs of each method that takes no inputs, as the file stores them."""
    methods = reader.read(program).methods
    return {m.name: [m.values[index] for index in m.outputs] for m in methods if not m.inputs}
