"""Frozen pretrained networks from timm and Hugging Face, each with its own preprocessing."""

import inspect
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from aclmpi.errors import InputError, needs_extra

MAX_TOKENS = 512


class Framing(NamedTuple):
    """The network sees the central square of this `share` of the shorter side, at `side` pixels."""

    side: int
    share: float
    mode: str  # bilinear or bicubic


def repository(name: str) -> str:
    """On Hugging Face, where timm keeps its weights too; or a folder."""
    kind, _, rest = name.partition(":")
    if kind != "timm" or Path(rest).is_absolute():
        return rest
    with needs_extra("backbones", "model.backbone"):
        import timm
    if not timm.is_model(rest.partition(".")[0]):
        raise InputError(
            f"model.backbone: timm has no model '{rest}'. Give a name from timm.list_pretrained()."
        )
    found = timm.get_pretrained_cfg(rest) if "." not in rest else None
    return (found and found.hf_hub_id) or f"timm/{rest}"


def _settings(folder: Path, name: str) -> Any:
    return json.loads((folder / name).read_bytes()) if (folder / name).exists() else {}


def _transformer(folder: Path, part: str) -> tuple[Any, Any]:
    """The library, and the model or its `part`. No code of the repository's is run."""
    with needs_extra("backbones", "model.backbone"):
        import transformers
    transformers.logging.set_verbosity(logging.ERROR)  # it lists the head that is left out
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModel.from_pretrained(
        folder, use_safetensors=True, trust_remote_code=False
    ).float()
    if model.config.is_encoder_decoder:
        model = model.get_encoder()
    return transformers, getattr(model, part, model)


class ImageBackbone(nn.Module):
    """From (n, height, width, 1 or 3), where `levels` are black and white, to features."""

    mean: Tensor
    std: Tensor

    def __init__(self, folder: Path, side: int | None) -> None:
        super().__init__()
        self.levels = (0.0, 255.0)
        self.options: dict[str, Any] | None = None  # of a call, for a model of transformers
        from_timm = "architecture" in _settings(folder, "config.json")
        mean, std = (self._from_timm if from_timm else self._from_transformers)(folder, side)
        for name, values in (("mean", mean), ("std", std)):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32).view(-1, 1, 1))
        self.requires_grad_(False).eval()

    def _from_timm(self, folder: Path, side: int | None) -> tuple[Any, Any]:
        with needs_extra("backbones", "model.backbone"):
            import timm
        fixed = _settings(folder, "config.json").get("pretrained_cfg", {}).get("fixed_input_size")
        sized: dict[str, Any] = {"img_size": side} if side and fixed else {}
        self.network = timm.create_model(f"local-dir:{folder}", True, num_classes=0, **sized)
        own = timm.data.resolve_model_data_config(self.network)
        mode = "bilinear" if own["interpolation"] == "bilinear" else "bicubic"
        self.framing = Framing(side or own["input_size"][-1], own["crop_pct"], mode)
        return own["mean"], own["std"]

    def _from_transformers(self, folder: Path, side: int | None) -> tuple[Any, Any]:
        if not _settings(folder, "preprocessor_config.json"):
            raise ValueError("it takes no images")
        transformers, self.network = _transformer(folder, "vision_model")
        processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        own = processor.to_dict()
        scaled = own["size"].get("shortest_edge") or own["size"]["height"]
        kept = own["crop_size"]["height"] if own.get("do_center_crop") else scaled
        mode = "bilinear" if own.get("resample") == 2 else "bicubic"
        self.framing = Framing(side or kept, own.get("crop_pct") or kept / scaled, mode)
        flag = "interpolate_pos_encoding"
        self.options = (
            {flag: True} if flag in inspect.signature(self.network.forward).parameters else {}
        )
        names = " ".join(name for name, _ in self.network.named_parameters())
        self.summary_token = "cls_token" in names or "class_embedding" in names
        return (own["image_mean"], own["image_std"]) if own.get("do_normalize") else (0, 1)

    def forward(self, x: Tensor) -> Tensor:
        (black, white), (side, share, mode) = self.levels, self.framing
        x = (x.permute(0, 3, 1, 2).float() - black) / (white - black)
        if x.shape[2:] != (side, side):
            factor = int(side / min(share, 1)) / min(x.shape[2:])
            size = [max(side, int(factor * length + 1e-6)) for length in x.shape[2:]]
            # PyTorch's bicubic is Pillow's only with antialiasing.
            x = nn.functional.interpolate(x, size, mode=mode, antialias=True).clamp(0, 1)
            whole = round if self.options is None else int  # as timm does, or transformers
            top, left = (whole((length - side) / 2) for length in size)
            x = x[:, :, top : top + side, left : left + side]
        x = (x.expand(-1, 3, -1, -1) - self.mean) / self.std
        if self.options is None:
            return self.network(x)
        # Not the pooler's output: a classifier's checkpoint leaves that layer random.
        hidden = self.network(pixel_values=x, **self.options).last_hidden_state
        if hidden.ndim == 4:
            return hidden.mean((2, 3))
        return hidden[:, 0] if self.summary_token else hidden.mean(1)


class TextBackbone(nn.Module):
    """The mean of a text's token states, or the first if a sentence model's settings say so."""

    def __init__(self, folder: Path, tokens: int | None) -> None:
        super().__init__()
        if not any(folder.glob("*token*")) and not any(folder.glob("vocab*")):
            raise ValueError("it takes no text")
        transformers, self.network = _transformer(folder, "text_model")
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        most = min(self.tokenizer.model_max_length, MAX_TOKENS)
        usual = _settings(folder, "sentence_bert_config.json").get("max_seq_length")
        self.tokens = min(tokens or usual or most, most)
        self.first = _settings(folder, "1_Pooling/config.json").get("pooling_mode_cls_token", False)
        self.requires_grad_(False).eval()

    def forward(self, texts: Sequence[str]) -> Tensor:
        options = {"padding": True, "truncation": True, "max_length": self.tokens}
        batch = self.tokenizer([text or " " for text in texts], return_tensors="pt", **options)
        device = next(self.parameters()).device
        numbers, mask = (batch[key].to(device) for key in ("input_ids", "attention_mask"))
        hidden = self.network(input_ids=numbers, attention_mask=mask).last_hidden_state
        if self.first:
            return hidden[:, 0]
        return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
