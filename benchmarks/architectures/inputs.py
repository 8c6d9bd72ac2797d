"""Guesses what a model can be fed, from its signature and its config."""

import inspect
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

WORDS, TARGET_WORDS, PADDING = 13, 9, 3
Inputs = dict[str, Any]


class Sample(NamedTuple):
    """Two examples. The first half of each medium's rows belongs to the first."""

    text: dict[str, Tensor]  # each [2, tokens]
    media: dict[str, Tensor]

    def plain(self) -> Inputs:
        return self.text | self.media

    def padded(self, side: str) -> Inputs:
        """The inputs with a mask that makes padding of the second example's tokens at one end."""
        inputs = self.plain()
        for prefix in ("", "decoder_"):
            if f"{prefix}input_ids" in self.text:
                real = torch.ones_like(self.text[f"{prefix}input_ids"])
                real[1, slice(PADDING) if side == "left" else slice(-PADDING, None)] = 0
                inputs[f"{prefix}attention_mask"] = real
        return inputs

    def alone(self, index: int) -> Inputs:
        """One example as a document. The second is shorter than the first."""
        text = {name: x[index : index + 1, : x.shape[1] - index * PADDING] for name, x in self.text.items()}
        media = {name: x.chunk(2)[index] for name, x in self.media.items()}
        return text | media | {"position_ids": torch.arange(text["input_ids"].shape[1])[None]}

    def packed(self, with_offsets: bool) -> Inputs:
        """Both documents in one row, as DataCollatorWithFlattening lays them out."""
        first, second = self.alone(0), self.alone(1)
        row = {name: torch.cat([first[name], second[name]], 1) for name in (*self.text, "position_ids")}
        longest = first["input_ids"].shape[1]
        offsets = torch.tensor([0, longest, row["input_ids"].shape[1]], dtype=torch.int32)
        boundaries = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
        boundaries |= {"max_length_q": longest, "max_length_k": longest}
        return row | self.media | (boundaries if with_offsets else {})


def find_sample(model: PreTrainedModel) -> Sample:
    """The richest sample that the model runs on: with images or audio if possible, or else text alone."""
    parameters = inspect.signature(model.forward).parameters
    errors = []
    for media in [*_images(model, parameters), *_sounds(model, parameters), {}]:
        token = _setting(model.config, *_placeholder_names(media)) if media else None
        counts = [0 if token is None else getattr(model.config, "num_query_tokens", 2)]
        for placeholders in counts:
            sample = Sample(_text(parameters, token, placeholders, media), media)
            try:
                model(**sample.plain())
            except Exception as error:  # a wrong guess can raise anything
                errors.append(error)
                counts += _placeholders_needed(model, error) if len(counts) == 1 else []
            else:
                return sample
    raise errors[0]


def _placeholders_needed(model: PreTrainedModel, error: Exception) -> list[int]:
    """The numbers of placeholder tokens per example that the model's error may be asking for.

    The error counts either features or their elements.
    """
    found = re.search(r"tokens:? \d+, features:? (\d+)", str(error))
    if found is None:
        return []
    count = int(found[1]) // 2
    return [x for x in (count // model.get_input_embeddings().weight.shape[1], count) if 0 < x <= 600]


def _placeholder_names(media: dict[str, Tensor]) -> tuple[str, str]:
    kind = "image" if "pixel_values" in media else "audio"
    return f"{kind}_token_id", f"{kind}_token_index"


def _text(
    parameters: Any, token: int | None, placeholders: int, media: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Random words with the placeholders for the media among them, and whatever goes with each word."""
    text = {}
    if "input_ids" in parameters:
        text["input_ids"] = ids = torch.randint(5, 25, (2, WORDS + placeholders))
        if token is not None:
            ids[ids == token] = 4
            ids[:, PADDING + 1 : PADDING + 1 + placeholders] = token
            text |= {
                x: (ids == token).long() for x in ("mm_token_type_ids", "token_type_ids") if x in parameters
            }
        if media and "image_attention_mask" in parameters and "perceiver_embeddings" in parameters:
            text["image_attention_mask"] = torch.ones(*ids.shape, 1, dtype=torch.bool)
    if "decoder_input_ids" in parameters:
        text["decoder_input_ids"] = torch.randint(5, 25, (2, TARGET_WORDS))
    if "bbox" in parameters:
        text["bbox"] = torch.randint(50, (2, WORDS + placeholders, 4)).sort().values
    return text


def _setting(config: Any, *names: str) -> Any:
    """The first of these settings in the config, or else in its parts."""
    own = (getattr(config, name, None) for name in names)
    parts = (getattr(config, part, None) for part in getattr(config, "sub_configs", ()))
    nested = (_setting(part, *names) for part in parts)
    return next((x for found in (own, nested) for x in found if x is not None), None)


def _images(model: PreTrainedModel, parameters: Any) -> Iterator[dict[str, Tensor]]:
    vision = getattr(model.config, "vision_config", model.config)
    channels = _setting(vision, "num_channels", "in_channels") or 3
    patch, size = _setting(vision, "patch_size") or 16, _setting(vision, "image_size") or 64
    height, width = size[-2:] if isinstance(size, list | tuple) else (size, size)
    grid_name = next((name for name in ("image_grid_thw", "grid_thw") if name in parameters), None)
    if grid_name and isinstance(patch, int):
        name = "pixel_values" if "pixel_values" in parameters else "hidden_states"
        frames = _setting(vision, "temporal_patch_size") or 1
        for shape in ((channels * frames * patch**2,), (channels, patch, patch)):
            yield {grid_name: torch.tensor([[1, 4, 4]] * 2), name: torch.randn(32, *shape)}
    elif "aspect_ratio_ids" in parameters:
        tiles = torch.ones(2, 1, vision.max_num_tiles, dtype=torch.long)
        pixels = torch.randn(*tiles.shape, channels, height, width)
        yield {"pixel_values": pixels, "aspect_ratio_ids": tiles[..., 0], "aspect_ratio_mask": tiles}
    elif "pixel_values" in parameters:
        extras = (
            {"qformer_input_ids": torch.randint(5, 25, (2, WORDS))}
            if "qformer_input_ids" in parameters
            else {}
        )
        for tiles in ((), (1,), (_setting(vision, "num_frames") or 2,)):
            pixels = extras | {"pixel_values": torch.randn(2, *tiles, channels, height, width)}
            yield pixels
            if "image_sizes" in parameters:
                yield pixels | {"image_sizes": torch.tensor([[height, width]] * 2)}
    elif "flattened_patches" in parameters:
        yield {"flattened_patches": torch.randint(1, 9, (2, 12, 2 + vision.patch_embed_hidden_size)).float()}


def _sounds(model: PreTrainedModel, parameters: Any) -> Iterator[dict[str, Tensor]]:
    if "input_values" in parameters:
        yield {"input_values": torch.randn(2, 4000)}
        yield {"input_values": torch.randn(2, 1, 8000)}
        if spectrogram := _setting(model.config, "num_mel_bins"):
            yield {"input_values": torch.randn(2, _setting(model.config, "max_length") or 64, spectrogram)}
    if "input_features" in parameters:
        names = ("num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", "input_dim")
        bins = _setting(model.config, *names) or 80
        frames = 2 * (_setting(model.config, "max_source_positions") or 32)
        masks = [name for name in ("feature_attention_mask", "input_features_mask") if name in parameters]
        for shape, length in (((2, bins, frames), frames), ((2, 64, bins), 64)):
            yield {"input_features": torch.randn(shape)} | dict.fromkeys(masks, torch.ones(2, length).long())
    if "past_values" in parameters:
        shape = (_setting(model.config, "context_length") or 64, _setting(model.config, "num_input_channels"))
        yield {"past_values": torch.randn(2, *filter(None, shape))}
