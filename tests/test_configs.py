import yaml

from neuromtl.configs import load_yaml


def test_a_file_name_that_is_not_utf_8_is_loaded(tmp_path):
    config = {"table": b"caf\xe9.csv".decode("utf-8", "surrogateescape")}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config, allow_unicode=True), "utf-8")
    assert load_yaml(tmp_path / "config.yaml") == config
