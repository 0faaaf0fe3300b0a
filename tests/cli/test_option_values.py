"""Error messages for invalid option values."""

import pytest

from realatm.cli.arguments import build_parser


@pytest.mark.parametrize(
    ("command", "option", "values", "expected_message"),
    [
        ("restore", "--start", ["1m30s", "-1", "nan"], "is not a timestamp"),
        ("restore", "--fps", ["ntsc", "1/0", "0"], "is not a frame rate"),
        ("restore", "--crop", ["640x480", "0,0,0,8"], "is not X,Y,WIDTH,HEIGHT"),
        ("restore", "--keep", ["half", "101%"], "is not a percentage"),
        ("simulate", "--frames", ["2.5", "0"], "is not an integer of at least 1"),
        ("ui", "--port", ["http", "65536"], "is not a port number"),
    ],
)
def test_invalid_option_error_names_option_value_and_expected_format(command, option, values, expected_message, capsys):
    for value in values:
        with pytest.raises(SystemExit):
            build_parser().parse_args([command, "clip.mp4", f"{option}={value}"])
        assert f"argument {option}: {value} {expected_message}" in capsys.readouterr().err
