"""Frozen pretrained networks from timm and Hugging Face, each with its own preprocessing."""

import inspect
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from aclmpi.errors import InputError, needs_extra

MAX_TOKENS = 512
PILLOW_BILINEAR = 2  # how an image processor's settings name that filter


class Framing(NamedTuple):
    """The part of an image that a backbone sees: a central square, resized."""

    side: int  # in pixels, after resizing
    share: float  # of the image's shorter side
    mode: str  # bilinear or bicubic


def repository(name: str) -> str:
    """Return the Hugging Face repository, or the folder, with the files of a backbone's `name`."""
    library, _, model_name = name.partition(":")
    if library != "timm" or Path(model_name).is_absolute():
        return model_name

    timm = _import_timm()
    architecture, has_tag, _ = model_name.partition(".")
    if not timm.is_model(architecture):
        raise InputError(
            f"model.backbone: timm has no model '{model_name}'. Give a name from "
            "timm.list_pretrained()."
        )
    if not has_tag:
        default = timm.get_pretrained_cfg(model_name)
        if default and default.hf_hub_id:
            return default.hf_hub_id
    return f"timm/{model_name}"


class ImageBackbone(nn.Module):
    """Turns images of shape (n, height, width, 1 or 3) into features of shape (n, width)."""

    mean: Tensor
    std: Tensor
    network: nn.Module
    framing: Framing

    def __init__(self, folder: Path, side: int | None) -> None:
        """Load the model in `folder`, for images of this `side`, or else of its own."""
        super().__init__()
        self.levels = (0.0, 255.0)  # the values of black and white in the inputs
        self._from_timm = "architecture" in _settings(folder, "config.json")
        if self._from_timm:
            self._load_timm(folder, side)
        else:
            self._load_transformer(folder, side)
        self.requires_grad_(False).eval()

    def forward(self, x: Tensor) -> Tensor:
        black, white = self.levels
        x = (x.permute(0, 3, 1, 2).float() - black) / (white - black)
        if x.shape[2:] != (self.framing.side, self.framing.side):
            x = self._resize_and_crop(x)
        x = (x.expand(-1, 3, -1, -1) - self.mean) / self.std
        if self._from_timm:
            return self.network(x)

        # The pooler's output would not do: a classifier's checkpoint leaves that layer random.
        hidden = self.network(pixel_values=x, **self._call_options).last_hidden_state
        if hidden.ndim == 4:  # the maps of a convolutional network
            return hidden.mean((2, 3))
        return hidden[:, 0] if self._has_class_token else hidden.mean(1)

    def _resize_and_crop(self, x: Tensor) -> Tensor:
        """Return the framed squares of images of shape (n, channels, height, width)."""
        side = self.framing.side
        shorter_side = int(side / min(self.framing.share, 1))
        factor = shorter_side / min(x.shape[2:])
        size = [max(side, int(factor * length + 1e-6)) for length in x.shape[2:]]
        # PyTorch's bicubic is Pillow's only with antialiasing.
        x = nn.functional.interpolate(x, size, mode=self.framing.mode, antialias=True).clamp(0, 1)
        # The two libraries round an odd margin differently.
        to_whole = round if self._from_timm else int
        top, left = (to_whole((length - side) / 2) for length in size)
        return x[:, :, top : top + side, left : left + side]

    def _load_timm(self, folder: Path, side: int | None) -> None:
        timm = _import_timm()
        pretraining = _settings(folder, "config.json").get("pretrained_cfg", {})
        options = {}
        if side and pretraining.get("fixed_input_size"):
            options["img_size"] = side
        self.network = timm.create_model(
            f"local-dir:{folder}", pretrained=True, num_classes=0, **options
        )

        settings = timm.data.resolve_model_data_config(self.network)
        self.framing = Framing(
            side=side or settings["input_size"][-1],
            share=settings["crop_pct"],
            mode="bilinear" if settings["interpolation"] == "bilinear" else "bicubic",
        )
        self._register_scaling(settings["mean"], settings["std"])

    def _load_transformer(self, folder: Path, side: int | None) -> None:
        if not _settings(folder, "preprocessor_config.json"):
            raise ValueError("it takes no images")
        transformers = _import_transformers()
        self.network = _load_encoder(folder, "vision_model")
        self._call_options = {}
        if "interpolate_pos_encoding" in inspect.signature(self.network.forward).parameters:
            self._call_options["interpolate_pos_encoding"] = True
        self._has_class_token = any(
            "cls_token" in name or "class_embedding" in name
            for name, _ in self.network.named_parameters()
        )

        processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        settings = processor.to_dict()
        self.framing = _processor_framing(settings, side)
        if settings.get("do_normalize"):
            self._register_scaling(settings["image_mean"], settings["image_std"])
        else:
            self._register_scaling(0, 1)

    def _register_scaling(self, mean: Any, std: Any) -> None:
        """Keep the mean and deviation of pixels from 0 to 1: one for each channel, or for all."""
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(-1, 1, 1))


class TextBackbone(nn.Module):
    """Turns texts into features: the mean of their tokens' states, or else the first token's.

    The first token's is used where the settings of a sentence model ask for it.
    """

    def __init__(self, folder: Path, tokens: int | None) -> None:
        """Load the model in `folder`, to read so many `tokens` of a text, or its usual number."""
        super().__init__()
        if not any(folder.glob("*token*")) and not any(folder.glob("vocab*")):
            raise ValueError("it takes no text")
        transformers = _import_transformers()
        self.network = _load_encoder(folder, "text_model")
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token

        limit = min(self.tokenizer.model_max_length, MAX_TOKENS)
        usual = _settings(folder, "sentence_bert_config.json").get("max_seq_length")
        self.tokens = min(tokens or usual or limit, limit)
        pooling = _settings(folder, "1_Pooling/config.json")
        self._uses_first_token = pooling.get("pooling_mode_cls_token", False)
        self.requires_grad_(False).eval()

    def forward(self, texts: Sequence[str]) -> Tensor:
        batch = self.tokenizer(
            [text or " " for text in texts],
            return_tensors="pt",
            padding=True,
            truncation=True,
            max_length=self.tokens,
        )
        device = next(self.parameters()).device
        numbers = batch["input_ids"].to(device)
        mask = batch["attention_mask"].to(device)
        hidden = self.network(input_ids=numbers, attention_mask=mask).last_hidden_state
        if self._uses_first_token:
            return hidden[:, 0]
        lengths = mask.sum(1, keepdim=True).clamp(min=1)
        return (hidden * mask[..., None]).sum(1) / lengths


def _settings(folder: Path, name: str) -> Any:
    """Return the content of one of a model's JSON files, or no settings if it has no such file."""
    path = folder / name
    return json.loads(path.read_bytes()) if path.exists() else {}


def _processor_framing(settings: dict[str, Any], side: int | None) -> Framing:
    """Return the framing that the `settings` of an image processor of transformers amount to."""
    resized = settings["size"].get("shortest_edge") or settings["size"]["height"]
    cropped = settings["crop_size"]["height"] if settings.get("do_center_crop") else resized
    return Framing(
        side=side or cropped,
        share=settings.get("crop_pct") or cropped / resized,
        mode="bilinear" if settings.get("resample") == PILLOW_BILINEAR else "bicubic",
    )


def _load_encoder(folder: Path, part: str) -> nn.Module:
    """Return the encoder of a transformers model. No code of the repository's is run.

    Of a model for both images and text, it is the attribute that `part` names.
    """
    model = _import_transformers().AutoModel.from_pretrained(
        folder, use_safetensors=True, trust_remote_code=False
    )
    model = model.float()
    if model.config.is_encoder_decoder:
        model = model.get_encoder()
    return getattr(model, part, model)


def _import_timm() -> ModuleType:
    with needs_extra("backbones", "model.backbone"):
        import timm
    return timm


def _import_transformers() -> ModuleType:
    """Return the library, silenced: it would list the weights of the head that is left out."""
    with needs_extra("backbones", "model.backbone"):
        import transformers
    transformers.logging.set_verbosity(logging.ERROR)
    transformers.logging.disable_progress_bar()
    return transformers
