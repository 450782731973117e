"""A tiny model with random weights for each of several families of each task."""

from typing import NamedTuple

import transformers

from tests.hf import models
from tests.hf.models import DECODER, ENCODER, TEXT_ENCODER, VOCABULARY


class Family(NamedTuple):
    architecture: str
    settings: dict
    task: str | None = None

    def saved(self, folder, **changes):
        settings = {name: x() if callable(x) else x for name, x in (self.settings | changes).items()}
        return models.saved(folder, self.architecture, **settings)


def _resnet(*stages, kind="ResNetConfig"):
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16, 16, 32], "depths": [1] * 4}
    return lambda: getattr(transformers, kind)(**sizes, out_indices=list(stages))


_IDS = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
_STACKS = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
_STACKS |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "init_std": 0.2}
_BART = {**_IDS, **_STACKS, "max_position_embeddings": 40, "decoder_start_token_id": 1, "forced_eos_token_id": 1}
_T5 = {**_IDS, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 2}
_WHISPER = {**_IDS, **_STACKS, "max_source_positions": 50, "max_target_positions": 24, "decoder_start_token_id": 0}
_WHISPER |= {"begin_suppress_tokens": [1, 7]}
_GEMMA = {**DECODER, "head_dim": 16, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_WAVES = {**ENCODER, "vocab_size": 12, "conv_dim": [8] * 3, "conv_kernel": [10, 8, 8], "conv_stride": [5, 8, 8]}
_WAVES |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
_VISION = {**ENCODER, "image_size": 32, "patch_size": 8}
_PAIR = {"text_config": {**TEXT_ENCODER, **_IDS}, "vision_config": _VISION}
_DETR = {**_STACKS, "backbone_config": _resnet(4), "num_queries": 6, "num_labels": 3}
_RT_DETR = {"d_model": 32, "encoder_hidden_dim": 32, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "decoder_layers": 2}
_RT_DETR |= {"encoder_in_channels": [16, 16, 32], "decoder_in_channels": [32] * 3, "num_queries": 6, "num_labels": 3}
_RT_DETR |= {"backbone_config": _resnet(2, 3, 4, kind="RTDetrResNetConfig"), "initializer_range": 0.2}
_VITS = {"hidden_size": 16, "num_hidden_layers": 1, "ffn_dim": 16, "flow_size": 8, "spectrogram_bins": 9}
_VITS |= {"upsample_initial_channel": 8, "upsample_rates": [4], "upsample_kernel_sizes": [8], "vocab_size": 8}
_VITS |= {"resblock_kernel_sizes": [3], "resblock_dilation_sizes": [[1]], "depth_separable_num_layers": 1}
_VITS |= {"prior_encoder_num_flows": 1, "prior_encoder_num_wavenet_layers": 1, "duration_predictor_num_flows": 2}
_VITS |= {"posterior_encoder_num_wavenet_layers": 1, "initializer_range": 0.2}

FAMILIES = {
    "whisper": Family("WhisperForConditionalGeneration", _WHISPER),
    "moonshine": Family(
        "MoonshineForConditionalGeneration",
        {**_IDS, "hidden_size": 32, "intermediate_size": 48, "max_position_embeddings": 40, "initializer_range": 0.2}
        | {
            f"{stack}_num_{part}": 2
            for stack in ("encoder", "decoder")
            for part in ("hidden_layers", "attention_heads")
        },
    ),
    "t5": Family("T5ForConditionalGeneration", _T5),
    "mt5": Family("MT5ForConditionalGeneration", _T5),
    "umt5": Family("UMT5ForConditionalGeneration", _T5),
    "t5gemma": Family(
        "T5GemmaForConditionalGeneration", {"encoder": _GEMMA, "decoder": _GEMMA, "vocab_size": VOCABULARY}
    ),
    "bart": Family("BartForConditionalGeneration", _BART),
    "mbart": Family("MBartForConditionalGeneration", _BART),
    "marian": Family("MarianMTModel", _BART),
    "m2m100": Family(
        "M2M100ForConditionalGeneration", {**_BART, "pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2}
    ),
    "pegasus": Family("PegasusForConditionalGeneration", _BART),
    "blenderbot": Family("BlenderbotSmallForConditionalGeneration", _BART),
    "wav2vec2": Family("Wav2Vec2ForCTC", _WAVES),
    "wav2vec2, layer norm": Family(
        "Wav2Vec2ForCTC", {**_WAVES, "feat_extract_norm": "layer", "do_stable_layer_norm": True, "adapter_attn_dim": 4}
    ),
    "hubert": Family("HubertForCTC", _WAVES),
    "wavlm": Family("WavLMForCTC", _WAVES),
    "data2vec": Family("Data2VecAudioForCTC", _WAVES),
    "conformer": Family("Wav2Vec2ConformerForCTC", _WAVES),
    "keywords": Family("Wav2Vec2ForSequenceClassification", _WAVES),
    "vits": Family("VitsModel", _VITS),
    "vits, plain durations": Family("VitsModel", {**_VITS, "use_stochastic_duration_prediction": False}),
    "detr": Family("DetrForObjectDetection", _DETR),
    "conditional detr": Family("ConditionalDetrForObjectDetection", _DETR),
    "deformable detr": Family(
        "DeformableDetrForObjectDetection", {**_DETR, "backbone_config": _resnet(2, 3, 4), "decoder_layers": 2}
    ),
    "rt-detr": Family("RTDetrForObjectDetection", _RT_DETR),
    "rt-detr 2": Family("RTDetrV2ForObjectDetection", _RT_DETR),
    "d-fine": Family("DFineForObjectDetection", _RT_DETR),
    "yolos": Family("YolosForObjectDetection", {**ENCODER, "image_size": [64, 96], "num_detection_tokens": 6}),
    "table transformer": Family("TableTransformerForObjectDetection", _DETR),
    "clip": Family("CLIPModel", {**_PAIR, "projection_dim": 16}),
    "siglip": Family("SiglipModel", _PAIR),
    "chinese clip": Family("ChineseCLIPModel", {**_PAIR, "projection_dim": 16}),
    "bert vectors": Family("BertModel", TEXT_ENCODER, "embeddings"),
    "mpnet vectors": Family("MPNetModel", TEXT_ENCODER, "embeddings"),
    "modernbert vectors": Family("ModernBertModel", {**DECODER, "local_attention": 8}, "embeddings"),
    "qwen3 vectors": Family("Qwen3Model", {**DECODER, "head_dim": 16}, "embeddings"),
    "gemma3 vectors": Family("Gemma3TextModel", {**_GEMMA, "use_bidirectional_attention": True}, "embeddings"),
    "t5 vectors": Family("T5EncoderModel", _T5, "embeddings"),
    "roberta masks": Family("RobertaForMaskedLM", TEXT_ENCODER, "fill-mask"),
    "distilbert masks": Family("DistilBertForMaskedLM", {**TEXT_ENCODER, "hidden_dim": 48}, "fill-mask"),
    "deberta labels": Family(
        "DebertaV2ForSequenceClassification",
        {
            **TEXT_ENCODER,
            "pooler_hidden_size": 32,
            "relative_attention": True,
            "position_buckets": 16,
            "pos_att_type": ["p2c", "c2p"],
        },
    ),
    "bart labels": Family("BartForSequenceClassification", _BART),
    "t5 labels": Family("T5ForSequenceClassification", _T5),
}
