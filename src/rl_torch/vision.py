"""Shows a text model the images of its prompts. The vision tower is frozen, so each image is encoded only once.

A pass may hold a prefix tree, padded rows, or any part of a prompt, which the model's own code for images cannot take.
So the model is called as for text, and a hook puts the images' features and positions into its decoder's inputs.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from cachetools import LRUCache
from torch import Tensor, nn

from rl_core.images.decoding import decode
from rl_core.images.tokens import has_images, image_spans
from rl_core.model.preprocessing import load_processor, process_image
from rl_core.model.setup import ModelSetup
from rl_core.sizes import IMAGE_CACHE_BYTES

ReadImage = Callable[[str], bytes]  # takes a key
TEXT_INPUTS = ("input_ids", "attention_mask", "mm_token_type_ids")  # the processor's other outputs are for the tower


class Stretch(NamedTuple):
    """The positions of one sequence that a pass holds. A pass is such stretches, end to end."""

    ids: Sequence[int]  # of the whole sequence
    start: int
    end: int


class _EncodedImage(NamedTuple):
    ids: Tensor  # [tokens], the real ones. Some families put words such as "row 1" between an image's tiles
    is_feature: Tensor  # [tokens], whether the tower gives this token's embedding
    features: Tensor  # [tokens, levels, hidden size]. Qwen3-VL adds each level but the first after a block


class NoVision:
    """Stands in for a model that sees no images."""

    def seeing(self, stretches: Iterable[Stretch], read: ReadImage) -> AbstractContextManager[None]:
        """While the block lasts, the model takes the ids of these stretches, with those of their images."""
        return nullcontext()

    def position_shift(self, ids: Sequence[int], read: ReadImage) -> int:
        """Returns how far the position of a token after these is from its index. Qwen's images take fewer."""
        return 0


class Vision(NoVision):
    def __init__(self, model: Any, processor: Any) -> None:
        self._model = model
        self._processor = processor
        self._has_grid_positions = hasattr(model.base_model, "get_rope_index")  # Qwen's M-RoPE
        self._encoded: LRUCache[str, _EncodedImage] = LRUCache(IMAGE_CACHE_BYTES, lambda image: image.features.nbytes)
        self._grids: LRUCache[str, Tensor] = LRUCache(2**14)  # each [3, tokens]

    @contextmanager
    def _seeing(self, stretches: list[Stretch], read: ReadImage) -> Iterator[None]:
        slots, images = self._image_tokens(stretches, read)
        positions = None
        if self._has_grid_positions:
            positions = torch.cat([self._positions(ids, read)[:, start:end] for ids, start, end in stretches], dim=1)
        embeddings = self._model.get_input_embeddings()
        put_in = partial(self._put_in_images, slots, images, positions)
        with (
            embeddings.register_forward_pre_hook(lambda _, inputs: inputs[0].clamp(min=0)),
            self._model.get_decoder().register_forward_pre_hook(put_in, with_kwargs=True),
        ):
            yield

    def seeing(self, stretches: Iterable[Stretch], read: ReadImage) -> AbstractContextManager[None]:
        stretches = list(stretches)
        if not any(has_images(stretch.ids) for stretch in stretches):
            return nullcontext()
        return self._seeing(stretches, read)

    def position_shift(self, ids: Sequence[int], read: ReadImage) -> int:
        if not (self._has_grid_positions and has_images(ids)):
            return 0
        return int(self._positions(ids, read).max()) + 1 - len(ids)

    def _image_tokens(self, stretches: list[Stretch], read: ReadImage) -> tuple[list[int], list[_EncodedImage]]:
        """Returns which of the pass's tokens belong to images, and the parts of the images that they are."""
        slots: list[int] = []
        parts = []
        first_slot = 0
        for ids, start, end in stretches:
            for span in image_spans(ids):
                first, last = max(span.start, start), min(span.end, end)
                if first < last:
                    image = self._encode(span.key, read)
                    parts.append(_EncodedImage(*(each[first - span.start : last - span.start] for each in image)))
                    slots += range(first_slot + first - start, first_slot + last - start)
            first_slot += end - start
        return slots, parts

    def _positions(self, ids: Sequence[int], read: ReadImage) -> Tensor:
        """Returns each token's position in time, height and width, as [3, tokens]. For text the three are equal."""
        positions = torch.arange(len(ids)).repeat(3, 1)
        for key, start, end in image_spans(ids):
            if key not in self._grids:
                self._encoded.pop(key, None)
                self._encode(key, read)
            grid = self._grids[key]
            positions[:, start:end] = positions[:, start : start + 1] + grid
            positions[:, end:] += int(grid.max()) + 1 - (end - start)
        return positions

    def _put_in_images(
        self,
        slots: list[int],
        parts: list[_EncodedImage],
        positions: Tensor | None,
        decoder: nn.Module,
        args: Any,
        kwargs: dict[str, Any],
    ) -> tuple[Any, dict[str, Any]]:
        embeddings = kwargs["inputs_embeds"]  # [rows, tokens, hidden size]
        shape = embeddings.shape[:2]
        if positions is not None:
            kwargs["position_ids"] = positions.to(embeddings.device).view(3, *shape)
        if not parts:
            return args, kwargs

        ids, is_feature, features = (torch.cat(each).to(embeddings.device) for each in zip(*parts, strict=True))
        where = torch.tensor(slots, device=embeddings.device)
        of_images = torch.where(is_feature[:, None], features[:, 0], self._model.get_input_embeddings()(ids))
        kwargs["inputs_embeds"] = embeddings.flatten(0, 1).index_copy(0, where, of_images).view_as(embeddings)
        if features.shape[1] > 1:
            mask = is_feature.new_zeros(shape.numel()).index_copy(0, where, is_feature)
            kwargs["visual_pos_masks"] = mask.view(shape)
            kwargs["deepstack_visual_embeds"] = list(features[is_feature, 1:].unbind(1))
        return args, kwargs

    @torch.no_grad()
    def _encode(self, key: str, read: ReadImage) -> _EncodedImage:
        """Runs the tower on an image, unless it has lately. The result lies in host memory."""
        if key in self._encoded:
            return self._encoded[key]
        inputs = process_image(self._processor, decode(read(key)))
        ids = inputs["input_ids"]
        is_feature = ids[0] == self._model.config.image_token_id
        whole = self._model.base_model
        if self._has_grid_positions:
            token_types = is_feature[None].int()
            grid, _ = whole.get_rope_index(ids, mm_token_type_ids=token_types, image_grid_thw=inputs["image_grid_thw"])
            self._grids[key] = grid[:, 0]

        device = self._model.get_input_embeddings().weight.device
        pixels = {name: tensor.to(device) for name, tensor in inputs.items() if name not in TEXT_INPUTS}
        output = whole.get_image_features(**pixels, return_dict=True)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        stacked = torch.stack([_as_rows(level) for level in levels], dim=1).cpu()
        features = stacked.new_zeros(len(is_feature), *stacked.shape[1:])
        features[is_feature] = stacked
        self._encoded[key] = image = _EncodedImage(ids[0], is_feature, features)
        return image


def _as_rows(features: Tensor | Sequence[Tensor]) -> Tensor:
    """Takes the features by tile or by image, and returns them as [tokens, hidden size]."""
    joined = features if isinstance(features, Tensor) else torch.cat(list(features))
    return joined.flatten(0, -2)


def vision_of(model: Any, model_dir: str | Path, setup: ModelSetup) -> NoVision:
    return Vision(model, load_processor(model_dir, setup)) if setup.sees_images else NoVision()
