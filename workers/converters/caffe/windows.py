"""The sliding window of a convolution or a pooling, whose sizes a prototxt can spell in three ways."""

from collections.abc import Sequence

from pydantic import NonNegativeInt, PositiveInt

from workers.converters.caffe.parameters import Fields, Repeated, malformed


class Window(Fields):
    kernel_size: Repeated[PositiveInt] = ()
    kernel_h: PositiveInt | None = None
    kernel_w: PositiveInt | None = None
    stride: Repeated[PositiveInt] = ()
    stride_h: PositiveInt | None = None
    stride_w: PositiveInt | None = None
    pad: Repeated[NonNegativeInt] = ()
    pad_h: NonNegativeInt = 0
    pad_w: NonNegativeInt = 0

    def kernel(self, count: int) -> list[int]:
        return self._sizes("kernel_size", "kernel", count, None)

    def strides(self, count: int) -> list[int]:
        return self._sizes("stride", "stride", count, 1)

    def pads(self, count: int) -> list[int]:
        return self._sizes("pad", "pad", count, 0)

    def _sizes(self, field: str, stem: str, count: int, default: int | None) -> list[int]:
        if self.model_fields_set.isdisjoint({f"{stem}_h", f"{stem}_w"}):
            return per_axis(field, getattr(self, field), count, default)
        pair = [getattr(self, f"{stem}_h"), getattr(self, f"{stem}_w")]
        if getattr(self, field) or None in pair or count != 2:
            raise malformed(f'"{stem}_h" and "{stem}_w" go together, without "{field}", and only on two spatial axes')
        return pair


def per_axis(field: str, sizes: Sequence[int], count: int, default: int | None) -> list[int]:
    if not sizes and default is not None:
        return [default] * count
    if len(sizes) not in (1, count):
        raise malformed(f'"{field}" must be given once, or once for each of its {count} spatial axes')
    return list(sizes) * (count // len(sizes))
