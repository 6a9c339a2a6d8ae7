import pytest

from bulkhead.cli import main


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["serve", "--quantisation", "int8"], "did you mean --quantization?"),
        (["serve", "owner/name"], "did you mean --model owner/name?"),
        (["serve", "--gpu"], "add --help"),
    ],
)
def test_a_wrong_argument_gets_advice(arguments, advice, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert advice in capsys.readouterr().err


def test_the_bare_command_says_how_to_begin(capsys):
    assert main([]) == 2
    assert "To begin, run `bulkhead serve`" in " ".join(capsys.readouterr().err.split())
