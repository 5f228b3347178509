"""A frozen tower is in eval mode from the first step on."""

import json
import shutil

from support import image_rows, ranks


def test_a_frozen_towers_dropout_changes_nothing(vlm, tmp_path):
    rows = [image_rows.chat("<image>what?", images=[f"{number}.png"]) for number in range(2)]
    dataset = image_rows.write_data(tmp_path, rows)
    with_dropout = shutil.copytree(vlm("llava"), tmp_path / "with_dropout")
    config = json.loads((with_dropout / "config.json").read_text())
    config["vision_config"]["attention_dropout"] = 0.5
    (with_dropout / "config.json").write_text(json.dumps(config))

    [expected] = ranks.train(model=vlm("llava"), dataset=dataset, output_dir=tmp_path / "plain", max_steps=1)
    [step] = ranks.train(model=with_dropout, dataset=dataset, output_dir=tmp_path / "out", max_steps=1)
    assert step["loss"] == expected["loss"]
    assert step["grad_norm"] == expected["grad_norm"]
