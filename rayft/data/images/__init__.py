"""Images, from a row's cell to the model's inputs.

An image is handled twice. A tokenizer checks it and counts its tokens, and the row then carries only a reference.
Its pixels, which are thousands of times as large as a row, are made just before its step, for the rank that needs them.

    references.py   what a row says about its images
    files.py        reading them from a disk, a store, a data URL or the web
    decoding.py     bytes to RGB, and thumbnails
    processor.py    the model's own processor
    loading.py      the driver loads that, and checks what rayft makes of it
    setup.py        whether a run has images
    placing.py      an image's tokens in a text and in a sequence
    pixels.py       a rank's supply of processed images
    actors.py       the Ray actors that fill it
"""
