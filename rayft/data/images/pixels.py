"""A rank's supply of processed images. Others may make them ahead, and what nobody has made is made on the spot."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from rayft.data.examples import ImageFile, Images
from rayft.data.images.processor import ProcessedImages, Processor, ProcessorSpec
from rayft.data.steps import RankBatch
from rayft.errors import TrainingError

# Of one step's pixels, about this much is made ahead.
MOST_BYTES_AHEAD = 2 << 30

# Gets the images of some sequences, and the bytes after which it stops. It returns None for what it has not made.
ProcessAhead = Callable[[list[tuple[ImageFile, ...]], int], list[ProcessedImages | None]]


class PixelSupply:
    """It holds the pixels of the running step and of the next."""

    def __init__(self, spec: ProcessorSpec) -> None:
        self.processor = Processor(spec)
        # Each model that runs on the batches adds a function that tells whether it would ask for these pixels.
        self.consumers: list[Callable[[Images], bool]] = []
        self._of_this_step: dict[bytes, ProcessedImages] = {}

    def get(self, images: Images) -> ProcessedImages:
        processed = self._of_this_step.get(images.key) or self.processor.process(images.files)
        if list(map(len, processed.spans)) != list(map(len, images.spans)):
            raise TrainingError(
                f"The model's processor gives {images.files[0].name} another number of tokens than a blank image "
                "of that size, which rayft cannot follow. Turn that off with --processor_kwargs."
            )
        return processed

    def beside(self, batches: Iterable[RankBatch], process: ProcessAhead | None) -> Iterator[RankBatch]:
        """The same batches. While one is trained on, a thread fetches the next, and its pixels."""
        batches = iter(batches)

        def fetch() -> tuple[RankBatch | None, dict[bytes, ProcessedImages]]:
            batch = next(batches, None)
            return batch, self._process(batch, process) if batch else {}

        thread = ThreadPoolExecutor(1)
        upcoming: Future[tuple[RankBatch | None, dict[bytes, ProcessedImages]]] = thread.submit(fetch)
        while True:
            batch, self._of_this_step = upcoming.result()
            if batch is None:
                return
            upcoming = thread.submit(fetch)
            yield batch

    def _process(self, batch: RankBatch, process: ProcessAhead | None) -> dict[bytes, ProcessedImages]:
        all_images = [images for micro_batch in batch.micro_batches for images in micro_batch.images if images]
        wanted = {images.key: images for images in all_images if any(wants(images) for wants in self.consumers)}
        ready = {key: self._of_this_step[key] for key in wanted.keys() & self._of_this_step.keys()}
        missing = {key: images.files for key, images in wanted.items() if key not in ready}
        room = MOST_BYTES_AHEAD - sum(processed.pixel_bytes for processed in ready.values())
        results = process(list(missing.values()), room) if process else [None] * len(missing)
        room -= sum(result.pixel_bytes for result in results if result)
        for (key, files), result in zip(missing.items(), results, strict=True):
            if result:
                ready[key] = result
            elif room > 0:
                ready[key] = self.processor.process(files)
                room -= ready[key].pixel_bytes
        return ready
