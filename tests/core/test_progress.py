from tvc.core.progress import progress_bar


def test_no_time_is_estimated_from_the_first_batch():
    with progress_bar("Reasoning", 100, done=50, unsteady=32) as bar:
        bar.update(31)
        early = str(bar)
        bar.update()
        assert ("<" in early, "<" in str(bar)) == (False, True)
