"""Finding near-copies: frames of one video, and augmented copies of one picture.

`thumbnails` shrinks each image, `descriptors` sums each up, `candidates` proposes pairs that look alike, `alignment`
tests a pair, and `grouping` joins the pairs that pass.
"""
