"""Whisper's languages, by code and by name."""

import re

_TABLE = """
    af afrikaans, am amharic, ar arabic, as assamese, az azerbaijani, ba bashkir, be belarusian,
    bg bulgarian, bn bengali, bo tibetan, br breton, bs bosnian, ca catalan, cs czech, cy welsh, da danish,
    de german, el greek, en english, es spanish, et estonian, eu basque, fa persian, fi finnish, fo faroese,
    fr french, gl galician, gu gujarati, ha hausa, haw hawaiian, he hebrew, hi hindi, hr croatian,
    ht haitian creole, hu hungarian, hy armenian, id indonesian, is icelandic, it italian, ja japanese,
    jw javanese, ka georgian, kk kazakh, km khmer, kn kannada, ko korean, la latin, lb luxembourgish,
    ln lingala, lo lao, lt lithuanian, lv latvian, mg malagasy, mi maori, mk macedonian, ml malayalam,
    mn mongolian, mr marathi, ms malay, mt maltese, my myanmar, ne nepali, nl dutch, nn nynorsk,
    no norwegian, oc occitan, pa punjabi, pl polish, ps pashto, pt portuguese, ro romanian, ru russian,
    sa sanskrit, sd sindhi, si sinhala, sk slovak, sl slovenian, sn shona, so somali, sq albanian,
    sr serbian, su sundanese, sv swedish, sw swahili, ta tamil, te telugu, tg tajik, th thai, tk turkmen,
    tl tagalog, tr turkish, tt tatar, uk ukrainian, ur urdu, uz uzbek, vi vietnamese, yi yiddish, yo yoruba,
    yue cantonese, zh chinese
"""
# Other names in common use, and ISO 639 codes that differ from Whisper's.
_ALIAS_TABLE = """
    ca valencian, es castilian, fa farsi, he iw, ht haitian, jw jv, lb letzeburgesch, my burmese, nl flemish,
    no nb, pa panjabi, ps pushto, ro moldavian, ro moldovan, si sinhalese, tl fil, tl filipino, zh cmn,
    zh mandarin
"""
_ENTRY = re.compile(r"(\w+) ([\w ]+)")

NAMES: dict[str, str] = dict(_ENTRY.findall(_TABLE))
_CODES = {code: code for code in NAMES} | {name: code for code, name in _ENTRY.findall(_TABLE + _ALIAS_TABLE)}


def language_code(name_or_code: str) -> str | None:
    """`German`, `de` and `de-DE` all give `de`."""
    return _CODES.get(re.split(r"[-_]", name_or_code.strip().lower(), maxsplit=1)[0])


def language_name(code: str) -> str:
    """In lower case, as OpenAI's API reports it."""
    return NAMES[code]
