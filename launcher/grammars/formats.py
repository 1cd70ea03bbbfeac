"""The values of `format` that are held. Any other is only a note, as JSON Schema has it."""

_LEAP_YEAR = "[0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00"
_YEAR = "[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9]"
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"(({_YEAR})-({_DAY})|({_LEAP_YEAR})-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_MINUTE})"
_N = "[0-9]{1,6}"
_HOURS = f"T({_N}H({_N}M({_N}S)?)?|{_N}M({_N}S)?|{_N}S)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_EMAIL = rf"{_ATOM}(\.{_ATOM})*@([a-zA-Z0-9]+(-[a-zA-Z0-9]+)*\.)+[a-zA-Z]{{2,}}"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_GROUP = _HEX + "{1,4}"
_SHORT_IPV6 = [
    f"({_GROUP}:){{{before}}}:({_GROUP}(:{_GROUP}){{0,{6 - before}}})?" for before in range(1, 7)
] + [f"::({_GROUP}(:{_GROUP}){{0,6}})?", f"({_GROUP}:){{7}}:"]
_IN_PATH = f"([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%{_HEX}{_HEX})"
_FRAGMENT = f"(#{_IN_PATH}*)?"
_AFTER_SCHEME = (
    f"(//([a-zA-Z0-9._-]+(:[0-9]{{1,5}})?([/?]{_IN_PATH}*)?|/{_IN_PATH}*)|[a-zA-Z0-9+]{_IN_PATH}*)"
)
_URI = f"[a-zA-Z][a-zA-Z0-9+.-]{{0,31}}:{_AFTER_SCHEME}{_FRAGMENT}"
_URI_REFERENCE = f"{_URI}|/?([a-zA-Z0-9._~-]+([/?]{_IN_PATH}*)?)?{_FRAGMENT}"
_POINTER = "(/([^/~]|~[01])*)*"

FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(({_N}Y({_N}M({_N}D)?)?|{_N}M({_N}D)?|{_N}D)({_HOURS})?|{_HOURS}|{_N}W)",
    "email": _EMAIL,
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"({_BYTE}\.){{3}}{_BYTE}",
    "ipv6": "|".join([f"({_GROUP}:){{7}}{_GROUP}", *_SHORT_IPV6]),
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    **{  # pydantic's names
        f"uuid{version}": f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"
        for version in range(1, 9)
    },
    "uri": _URI,
    "uri-reference": _URI_REFERENCE,
    "json-pointer": _POINTER,
}
