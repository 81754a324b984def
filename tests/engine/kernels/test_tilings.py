from engine.kernels.tilings import Tiling


def test_a_tma_tiling_is_used_only_for_shapes_that_fill_one_wave(monkeypatch):
    monkeypatch.setattr("engine.kernels.tilings.processor_count", lambda: 132)
    tiling = Tiling(128, 96, 64, 8, 5, tma=True)
    assert [tiling.fits(128, columns, 4096) for columns in (4096, 11008, 12288, 14336)] == [False, True, True, False]
    assert not tiling.fits(128, 12288, 4100)
