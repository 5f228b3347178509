"""The same chat in each provider's shape gives the same example, and the same rows in each container are the same."""

import datetime
import json

import datasets
import openpyxl
import pytest
from support import files, ranks, templates, tiny

from rayft import Config, InputError
from rayft.data.lines import LineNumbers
from rayft.data.sources import open_source, spreadsheets
from rayft.data.startup import open_data
from rayft.data.survey import all_rows
from rayft.data.tokenization import Encoder

PARAMETERS = {"type": "object", "properties": {"quay": {"type": "string"}}}
FUNCTION = {"name": "tide", "description": "High water.", "parameters": PARAMETERS}
ARGUMENTS = {"quay": "north"}
RESULT = '{"time": "06:00"}'
ASK = {"role": "user", "content": "When?"}
SAY = {"role": "assistant", "content": "Six."}
OPENAI = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        ASK,
        {"role": "assistant", "tool_calls": [{"function": {"name": "tide", "arguments": ARGUMENTS}}]},
        {"role": "tool", "content": RESULT},
        SAY | {"reasoning_content": "Hm."},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
}
ANTHROPIC = {
    "system": [{"type": "text", "text": "Be brief."}],
    "messages": [
        ASK,
        {"role": "assistant", "content": [{"type": "tool_use", "id": "t", "name": "tide", "input": ARGUMENTS}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t", "content": RESULT}]},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Six."}]},
    ],
    "tools": [{"name": "tide", "description": "High water.", "input_schema": PARAMETERS}],
}
BEDROCK = {
    "system": [{"text": "Be brief."}],
    "messages": [
        {"role": "user", "content": [{"text": "When?"}]},
        {"role": "assistant", "content": [{"toolUse": {"toolUseId": "t", "name": "tide", "input": ARGUMENTS}}]},
        {"role": "user", "content": [{"toolResult": {"toolUseId": "t", "content": [{"json": {"time": "06:00"}}]}}]},
        {"role": "assistant", "content": [{"reasoningContent": {"reasoningText": {"text": "Hm."}}}, {"text": "Six."}]},
    ],
    "toolConfig": {
        "tools": [{"toolSpec": {"name": "tide", "description": "High water.", "inputSchema": {"json": PARAMETERS}}}]
    },
}
GEMINI = {
    "systemInstruction": {"role": "system", "parts": [{"text": "Be brief."}]},
    "contents": [
        {"role": "user", "parts": [{"text": "When?"}]},
        {"role": "model", "parts": [{"functionCall": {"name": "tide", "args": ARGUMENTS}}]},
        {"parts": [{"function_response": {"name": "tide", "response": {"time": "06:00"}}}]},
        {"role": "model", "parts": [{"text": "Hm.", "thought": True}, {"text": "Six."}]},
    ],
    "tools": [{"functionDeclarations": [FUNCTION]}],
}


def encode(row, template="qwen3"):
    return templates.encode(templates.encoder(template), json.dumps(row).encode())


def text_of(row, template="qwen3"):
    encoded = encode(row, template)
    assert not encoded.reject, encoded.reject
    return templates.tokenizer(template).decode(templates.sequences(encoded)[-1].input_ids)


def assert_same(row, expected):
    assert text_of(row) == text_of(expected)
    assert templates.as_lists(encode(row).examples) == templates.as_lists(encode(expected).examples)
    assert encode(row).content_hash == encode(expected).content_hash


@pytest.mark.parametrize(("name", "row"), [("Anthropic", ANTHROPIC), ("Bedrock", BEDROCK), ("Gemini", GEMINI)])
def test_a_providers_chat_with_tools_and_reasoning(name, row, tmp_path):
    assert_same(row, OPENAI)
    assert encode(row).format.startswith(name)
    # A table gives each part the keys of all others.
    [from_table] = files.rows(files.write(tmp_path / "rows.parquet", files.parquet([as_table_row(row)])))
    assert_same(from_table, OPENAI)


def as_table_row(row):
    """Arrow has no column that is text in one message and a list in the next."""
    return row | {"messages": json.dumps(row["messages"])} if row is ANTHROPIC else row


@pytest.mark.parametrize(
    "pair",
    [
        {"human": "When?", "assistant": "Six."},
        {"Input": "When?", "Output": "Six.", "system": ""},
        {"user": "When?", "bot": "Six."},
        ["When?", "Six."],
    ],
)
def test_pairs_of_turns(pair):
    assert_same({"conversation": [pair, pair]}, {"messages": [ASK, SAY] * 2})
    assert encode({"conversation": [pair]}).format == "pairs of turns (conversation)"


def test_parts_that_have_a_value():
    answer = [{"type": "reasoning", "value": "Hm."}, {"type": "text", "value": "Six."}]
    row = {"messages": [ASK | {"content": [{"type": "text", "value": "When?"}]}, SAY | {"content": answer}]}
    assert_same(row, {"messages": [ASK, SAY | {"reasoning_content": "Hm."}]})


@pytest.mark.parametrize(
    ("part", "reason"),
    [({"type": "text", "body": "When?"}, "not text"), ({"type": "file"}, "not text"), ({"image": {}}, "has image")],
)
def test_a_part_that_is_not_understood_never_becomes_empty(part, reason):
    assert encode({"messages": [ASK | {"content": [part, {"text": "When?"}]}, SAY]}).reject.reason == reason


def test_documents_and_other_names_for_the_prompts_parts_are_used():
    row = {"messages": [ASK, SAY], "documents": [{"title": "Notice", "text": "At six."}]}
    assert "user\nNotice\nAt six.\n\nWhen?" in text_of(row)
    assert "user\nAt six.\n\nWhen?" in text_of({"instruction": "When?", "document": "At six.", "output": "Six."})
    assert "system\nBe brief." in text_of({"system_message": "Be brief.", "messages": [ASK, SAY]})


def test_a_template_with_a_place_for_documents_gets_them_there():
    tokenizer = tiny.tokenizer("{% for d in documents or [] %}[{{ d.title }}: {{ d.text }}]{% endfor %}" + tiny.CHATML)
    row = {"messages": [ASK, SAY], "documents": [{"title": "Notice", "content": "At six."}]}
    [(ids, _, _)] = templates.sequences(templates.encode(templates.encoder_for(tokenizer), row))
    assert tokenizer.decode(ids).startswith("[Notice: At six.]<|im_start|>user\nWhen?")


def test_hermes_has_its_schemas_and_the_tags_of_its_results_once():
    results = "<tool_response>\nfirst\n</tool_response>\n<tool_response>\nsecond\n</tool_response>"
    messages = [{"role": "system", "content": f"<tools>{json.dumps(OPENAI['tools'])}</tools>"}, ASK]
    messages += [SAY | {"content": "<tool_call>{}</tool_call>"}, {"role": "tool", "content": results}, SAY]
    text = text_of({"messages": messages, "tools": OPENAI["tools"]}, "qwen2_5")
    assert text.count("High water.") == 1
    assert f"user\n{results}<|im_end|>" in text


def test_a_chat_that_was_rendered_beforehand_gets_no_second_end():
    text = "<|im_start|>user\nWhen?<|im_end|>\n<|im_start|>assistant\nSix.<|im_end|>\n"
    assert text_of({"text": text}, "smollm2") == text


LONG = "The notice says that high water at the north quay is at six, and low water is at about noon."


@pytest.mark.parametrize(
    ("row", "warning"),
    [
        ({"messages": [ASK | {"attachment": LONG}, SAY]}, "text under attachment"),
        ({"messages": [ASK, SAY], "sources": [{"body": LONG}]}, "column sources is not used"),
        ({"messages": [OPENAI["messages"][0], ASK, SAY], "system": "Be rude."}, "column system is not used"),
        ({"messages": [ASK | {"content": LONG}, SAY], "prompt": LONG, "id": "x" * 99}, None),
    ],
)
def test_text_that_the_model_would_not_see_gets_a_warning(model_dir, tmp_path, row, warning):
    _, data = ranks.prepare(model=model_dir(), dataset=tiny.write_jsonl(tmp_path / "rows.jsonl", [row]))
    assert [warning in text for text in data.warnings] == ([True] if warning else [])


PAIRS = [{"question": f"Köln {number}", "answer": f'"{number}"]}}'} for number in range(40)]


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("key", ["data", "questions"])
def test_rows_under_a_key(tmp_path, key, indent):
    content = {"name": "é[{", "tags": [1], key: PAIRS, "after": {"authors": [{"id": 1}]}}
    path = files.write(tmp_path / "rows.json", json.dumps(content, indent=indent, ensure_ascii=False).encode())
    assert files.read(path, chunk_bytes=100) == list(enumerate(PAIRS, 1))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps({"train": PAIRS, "test": PAIRS}), 'several lists of rows, one of them under "test"'),
        (json.dumps({"system": "Be brief.", "data": PAIRS}), '"system" beside its list'),
        (json.dumps({"data": PAIRS, "weight": 0.5}), '"weight" beside its list'),
        (json.dumps({"data": PAIRS})[:-30], "broken JSON from item 40"),
    ],
)
def test_rows_under_a_key_are_never_lost(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        files.rows(files.write(tmp_path / "rows.json", text.encode()))


def test_a_row_with_a_list_of_examples_is_a_row(tmp_path):
    row = {"examples": PAIRS[:2], "question": "q", "answer": "a"}
    assert files.rows(tiny.write_jsonl(tmp_path / "one.jsonl", [row])) == [row]


def test_a_folder_of_markdown(tmp_path):
    for name, text in {"a.md": '{"a": 1}\n', "b/c.MD": "# Tides", "README.md": "About"}.items():
        files.write(tmp_path / name, text.encode())
    assert [document.text for document in files.rows(tmp_path)] == ['{"a": 1}\n', "# Tides"]
    assert "README.md" in open_source(str(tmp_path), 0).notes[0]


def test_a_workbook_as_people_fill_it(tmp_path, monkeypatch):
    book = openpyxl.Workbook()
    book.active.append(["Read the other sheets."])
    for title in ("North", "South"):
        sheet = book.create_sheet(title)
        for cells in (["Tides of 2026"], [], [None, "Question ", "Answer"], [None, title, 0.1 + 0.2], []):
            sheet.append(cells)
    sheet.append([None, datetime.datetime(2026, 1, 2), 7])
    sheet["C6"].number_format = "000"
    sheet.append([None, "Low?", "#N/A"])
    book.save(tmp_path / "rows.xlsx")
    assert files.read(tmp_path / "rows.xlsx") == [
        (4, {"Question": "North", "Answer": "0.3"}),
        (4, {"Question": "South", "Answer": "0.3"}),
        (6, {"Question": "2026-01-02", "Answer": "007"}),
        (7, "broken cell"),
    ]
    assert "are left out: Sheet." in " ".join(open_source(str(tmp_path), 0).notes)
    monkeypatch.setattr(spreadsheets, "MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(InputError, match="Save it as CSV"):
        files.rows(tmp_path / "rows.xlsx")


def test_two_stray_quotes_in_a_csv_do_not_join_rows(tmp_path):
    text = 'question,answer\nq1,"a1\nq2,a2\nq3,a3"\nq4,"Dear Sir,\nwell, no."\n'
    assert files.rows(files.write(tmp_path / "rows.csv", text.encode())) == [
        "broken CSV",
        {"question": "q4", "answer": "Dear Sir,\nwell, no."},
    ]


def test_a_dataset_of_hugging_face_gives_the_examples_of_its_rows(model_dir):
    def examples(dataset):
        data = open_data(Config(model=model_dir()), dataset=dataset)
        rows = all_rows(data.train, None, Encoder(data.tokenizer_spec, data.rules).map, LineNumbers())
        return [templates.as_lists(row.examples) for row, _ in rows]

    rows = tiny.numbered(300, padding=100)
    data = datasets.Dataset.from_list(rows)
    renamed = data.rename_column("answer", "other")
    transformed = renamed.with_transform(lambda batch: {"question": batch["question"], "answer": batch["other"]})
    encoder = templates.encoder_for(tiny.tokenizer())
    expected = [templates.as_lists(templates.encode(encoder, row).examples) for row in rows]
    for dataset in (data, data.with_format("torch"), transformed, data.to_iterable_dataset()):
        assert examples(dataset) == expected
    assert examples(data.select([7, 3])) == [expected[7], expected[3]]
    with pytest.raises(InputError, match=r"dataset\['train'\]"):
        examples(datasets.DatasetDict(train=data))


def test_merged_cells_bare_formulas_and_hidden_sheets(tmp_path):
    book = openpyxl.Workbook()
    for sheet in (book.active, book.create_sheet("Draft")):
        for cells in (
            ["system", "question", "answer"],
            ["Be brief.", "q1", "a1"],
            [None, "q2", "a2"],
            ["=A2", "q", "a"],
        ):
            sheet.append(cells)
        sheet.merge_cells("A2:A3")
    sheet.sheet_state = "hidden"
    book.save(tmp_path / "rows.xlsx")
    rows = [{"system": "Be brief.", "question": f"q{number}", "answer": f"a{number}"} for number in (1, 2)]
    assert files.rows(tmp_path / "rows.xlsx") == [*rows, "broken cell"]


def test_an_example_of_a_call_in_the_system_prompt_does_not_replace_the_schemas():
    system = {"role": "system", "content": 'Call like {"name": "tide", "parameters": {}}.'}
    assert "High water." in text_of({"messages": [system, ASK, SAY], "tools": OPENAI["tools"]})


def test_the_name_of_a_document_is_not_its_text():
    assert "report" not in text_of({"question": "When?", "answer": "Six.", "document": "report_2021.pdf"})
