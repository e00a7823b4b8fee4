import pytest

from mentionflow.spelling.hashtags import HashtagSplitter


@pytest.mark.parametrize(
    ("hashtag", "expected"),
    [
        ("#BlackFriday2024", "Black Friday 2024"),
        ("#Happy21stBirthday", "Happy 21st Birthday"),
        ("#NBAFinals", "NBA Finals"),
        ("#new_phone", "new phone"),
        ("#NEWPHONE", "NEW PHONE"),
        ("#YouTube", "YouTube"),
        ("#PS4", "PS4"),
        ("#iPadPro", "iPadPro"),
        ("#newphonex", "newphonex"),
        ("#東京タワー", "東京タワー"),
    ],
)
def test_split_separates_words_and_keeps_names(hashtag, expected):
    assert HashtagSplitter({"new": 0, "phone": 1}, {"youtube"}).split(hashtag) == expected
