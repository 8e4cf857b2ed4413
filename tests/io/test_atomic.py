import resource

from pp_bounded._io.atomic import _Draft


def test_a_draft_that_has_run_out_of_room_reads_back_what_it_was_given(tmp_path):
    before, room = resource.getrlimit(resource.RLIMIT_FSIZE), bytearray(b"?" * 9)
    with _Draft(tmp_path / "draft", "x+") as file:
        resource.setrlimit(resource.RLIMIT_FSIZE, (4, before[1]))
        try:
            for place, data in [(0, b"abc"), (3, b"defg"), (1, b"X")]:
                file.seek(place)
                file.write(data)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
        file.seek(0)
        assert file.readinto(room) == 9
    assert file.error
    assert room == b"aXcdefg\0\0"
