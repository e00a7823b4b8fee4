import pytest

from mentionflow.errors import InputFileError
from mentionflow.linking.catalog import CatalogEntry
from mentionflow.linking.loading import read_catalog

EXPECTED_ENTRIES = [
    CatalogEntry("1", "L'Oréal", "company", ("@loreal", "Loreal Paris"), ("hair", "skin"), {"parent": "a, b"})
]


@pytest.fixture
def read_catalog_content(tmp_path):
    def read_catalog_content(content):
        (tmp_path / "catalog").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_catalog(tmp_path / "catalog")

    return read_catalog_content


@pytest.mark.parametrize(
    "content",
    [
        'id,name,type,aliases,context,parent\n1,L\'Oréal,company,@loreal|Loreal Paris,hair|skin,"a, b"\n',
        "\ufeffsep=;\r\nID; Name ;TYPE;Alias;Context;Parent;\r\n;;;;;;\r\n1; L'Oréal ;Company;'@loreal | Loreal  Paris;"
        "hair, skin;a, b;\r\n\r\n",
        'id,name,type,aliases,context,parent,_note\n1,L\'Oréal,Ｃompany.,@loreal|Loreal Paris,hair|skin,"a, b",ask Bo',
        "Our brands\r\rparent\tname\tid\ttype\taliases\tcontext\r"
        "a, b\tL'Oréal\t1\tcompany\t@loreal;Loreal Paris\thair skin",
        '\n{"id": 1, "Name": "L\'Oréal", "type": "company", "aliases": ["@loreal", "Loreal Paris"], '
        '"context": "hair|skin", "attributes": {"parent": "a, b"}}',
    ],
)
def test_read_catalog_any_dialect_returns_same_entries(read_catalog_content, content):
    assert read_catalog_content(content) == EXPECTED_ENTRIES


@pytest.mark.parametrize(
    ("content", "pattern"),
    [
        ("id,name,type\na,A1,x\n\na,B1,x", "line 4: .*'a'.* line 2"),
        ("id,name,type,aliases\na,Land Rover,x,\nb,B1,x,land-rover", "line 3: .*'land-rover'.*'a'.* line 2"),
        ("id,name,type\na,,x", 'line 2: "name"'),
        ("id,name,type\na,Acme, Inc,x", "line 2: .*','"),
        ('id,name,type,note\na,A1,x,"open\nb,B1,x,\n', "line 2: .*quot"),
        ('id,name,type,aliases\na,A1,x,"@one, @two"', "line 2: .*'@one, @two'"),
        ("id,name,type\na,!!!,x", "line 2: .*'!!!'"),
        ("id,name,type,Name\n", "line 1: .*'name'"),
        ("id,name,type\na," + "ab " * 200 + ",x", "line 2: .*599.*300"),
        ('{"id": "a", "name": "A1", "type": "x", "more": ' + "[" * 300 + "]" * 300 + "}", "line 1: .*depth of 20"),
        ("id,brand\n", "line 1: .*id, name, type"),
        ("id,name,type\na,Café,x".encode("cp1252"), "line 2: .*UTF-8"),
        ('{"id": "a", "name": "A1", "type": "x", "aliases": 3}', 'line 1: "aliases".* 3'),
        ('[\n  {"id": "a", "name": "A1", "type": "x"}\n]', "line 1: .*jq -c[^\n]*$"),
        ('{\n  "id": "a"\n}', "line 1: .*jq -c"),
        ('{"id": "a",\n"name": "A1"}', "line 1: .*invalid JSON"),
    ],
)
def test_read_catalog_invalid_content_error_names_line_and_value(read_catalog_content, content, pattern):
    with pytest.raises(InputFileError, match=pattern):
        read_catalog_content(content)
