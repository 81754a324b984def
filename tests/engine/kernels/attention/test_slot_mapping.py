import pytest

from engine.kernels.attention.slot_mapping import build_metadata_triton
from tests.engine.kernels.cases import make_rows


@pytest.mark.parametrize(("sizes", "offset"), [(1, 0), (1, -1), (5, 2), ([1, 300, 0], 0)])
@pytest.mark.parametrize("page_size", [1, 16])
def test_build_metadata_matches_its_twin(sizes, offset, page_size):
    expected = make_rows([3, 16, 47], sizes, page_size, offset=offset)
    actual = make_rows([3, 16, 47], sizes, page_size, build_metadata_triton, offset)
    assert actual.query_len == expected.query_len
    for name in ("cu_seqlens_q", "seq_lens", "token_slots", "positions", "slot_mapping"):
        assert getattr(actual, name).tolist() == getattr(expected, name).tolist(), name
