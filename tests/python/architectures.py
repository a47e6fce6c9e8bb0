"""Small models of many architectures, with random weights, and inputs of any batch for each."""

import torch
import transformers
from torch import nn

TEXT = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 8, "use_cache": False}
VISION = TEXT | {"image_size": 32, "patch_size": 8}
T5 = {"vocab_size": 99, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}
WHISPER = {"vocab_size": 99, "d_model": 24, "encoder_layers": 1, "decoder_layers": 1}
WHISPER |= {"num_mel_bins": 8, "max_source_positions": 10, "pad_token_id": 0, "use_cache": False}


def tokens(rows):
    return torch.randint(3, 99, (rows, rows + 4))


def text(rows):
    mask = torch.ones(rows, rows + 4, dtype=torch.long)
    mask[0, -2:] = 0
    return {"input_ids": tokens(rows), "attention_mask": mask}


def images(rows):
    return {"pixel_values": torch.randn(rows, 3, 32, 32)}


def made(kind, auto="AutoModel", **sizes):
    config = transformers.AutoConfig.for_model(kind, **sizes)
    return getattr(transformers, auto).from_config(config)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU())
        self.low = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(8, 8, 3, 2, 1), nn.ReLU(inplace=True))
        self.up = nn.Sequential(
            nn.ConvTranspose2d(8, 4, 2, 2), nn.Upsample(scale_factor=2, mode="bilinear")
        )
        self.head = nn.Conv2d(12, 2, 2, padding="same")

    def forward(self, pixel_values):
        x = self.down(pixel_values)
        return self.head(torch.cat([x, self.up(self.low(x))], 1))


def causal(kind, **sizes):
    return made(kind, "AutoModelForCausalLM", **sizes)


ARCHITECTURES = {
    "bert": (lambda: made("bert", **TEXT), text),
    "mpnet": (lambda: made("mpnet", **TEXT), text),
    "gpt2": (lambda: causal("gpt2", **TEXT, use_cache=False), text),
    "llama": (lambda: causal("llama", **DECODER), lambda rows: {"input_ids": tokens(rows)}),
    "qwen3": (lambda: causal("qwen3", **DECODER, tie_word_embeddings=True), text),
    "t5": (
        lambda: made("t5", "AutoModelForSeq2SeqLM", **T5, use_cache=False),
        lambda rows: text(rows) | {"decoder_input_ids": tokens(rows)[:, 1:]},
    ),
    "whisper": (
        lambda: made("whisper", **WHISPER),
        lambda rows: {
            "input_features": torch.randn(rows, 8, 20),
            "decoder_input_ids": tokens(rows),
        },
    ),
    "vit": (lambda: made("vit", **VISION), images),
    "clip": (
        lambda: made("clip", text_config=TEXT, vision_config=VISION, projection_dim=16),
        lambda rows: text(rows) | images(rows),
    ),
    "resnet": (
        lambda: made("resnet", embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]),
        images,
    ),
    "efficientnet": (
        lambda: made("efficientnet", width_coefficient=0.2, depth_coefficient=0.2, hidden_dim=256),
        images,
    ),
    "unet": (UNet, images),
    "lstm": (
        lambda: nn.LSTM(5, 6, 2, batch_first=True, bidirectional=True),
        lambda rows: {"input": torch.randn(rows, 7, 5)},
    ),
}


def architecture(name):
    """In evaluation mode. No weight is left as zeros or ones."""
    torch.manual_seed(0)
    make, inputs = ARCHITECTURES[name]
    module = make().eval()
    with torch.no_grad():
        for weight in module.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return module, inputs
