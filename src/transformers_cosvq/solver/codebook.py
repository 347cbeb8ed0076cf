"""The codebooks as the solver uses them."""

from torch import Tensor

from cosvq_kernels.chained_search import ChainedCodebook
from cosvq_kernels.codebook_search import SearchableCodebook


class Codebook(SearchableCodebook):
    def find_nearest(self, h: Tensor, D: Tensor, s: Tensor) -> Tensor:
        """Return each row's best index, as `find_top_k` ranks them: h [rows, d], D [d, d], s [rows]."""
        return self.find_top_k(h[None], D[None], s[None, :, None], 1).flatten()


# With a chained codebook, the solver's indices are contexts: they include the two preceding indices.
type AnyCodebook = Codebook | ChainedCodebook
