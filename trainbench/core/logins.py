"""Finds the passwords that commands take without a flag that names them, as in `ipmitool -P`."""

import re
from functools import cache

from trainbench.core.redaction import MASK

# Between two words of a shell line or of a list. `"-p", password` in Python names a variable.
_GAP = r"""(?:["'], ?["']|(?:[, \t]|\\\n)+["']?)"""
# The rest of one command, up to the start of a flag. A list of shell lines may go on with mkdir.
_UP_TO_FLAG = r"""(?:[^;|&\n]|(?<=\\)\n){0,400}?(?<!mkdir)["', \t\n]"""
_USER = r"""[^\s:]{1,100}:["']?"""  # as in USER:PASSWORD
_FREEIPMI = r"ipmi-[a-z-]+|ipmi(?:power|console|monitoring|seld)|bmc-(?:info|device|config)"
_SNMP = r"snmp(?:bulk)?(?:get|getnext|walk|table|set|delta|status)"
_VENDORS = r"(?:id)?racadm7?|ilorest|redfishtool|rf_\w+\.py|fence_\w+"
_LOGIN = rf"login(?={_GAP}(?:[-$]|[\w-]+[.:]\w))"  # as in `docker login`, but not "a login node"

# What comes before the password, for each family of tools. A getopt flag needs no gap.
_BEFORE_PASSWORD = (
    rf"ipmitool\b{_UP_TO_FLAG}-[Pky]{_GAP}?",
    rf"(?:ipmiutil\b{_UP_TO_FLAG}-[PR]|plink\b{_UP_TO_FLAG}-pw){_GAP}",
    rf"(?:{_FREEIPMI})\b{_UP_TO_FLAG}(?:-[pk]{_GAP}?|--(?:password|k-g)(?:=|{_GAP}))",
    rf"(?:{_VENDORS}|{_LOGIN})\b{_UP_TO_FLAG}(?:-p|--password)(?:=|{_GAP})",
    rf"{_SNMP}\b{_UP_TO_FLAG}-(?:[AX]|c(?!{_GAP}?public\b)){_GAP}?",
    # Supermicro's tools take an address, a user and a password, in that order.
    rf"(?:SMCIPMITool(?:\.jar)?{_GAP}\S+ \S+|(?:sum|saa) -i \S+ -u \S+ -p){_GAP}",
    rf"(?i:onecli)\b{_UP_TO_FLAG}(?:-b|--bmc){_GAP}{_USER}",
    rf"curl\b{_UP_TO_FLAG}(?:-[a-zA-Z]{{0,8}}u{_GAP}?|--user(?:=|{_GAP})){_USER}",
    rf"sshpass{_GAP}-p{_GAP}?",
    rf"wandb{_GAP}login(?:{_GAP}--\w+)*{_GAP}(?=\w{{20}})",
)
# A variable, a placeholder, the next flag and a mask are no passwords.
_PASSWORD = r"""(?![\s$`{<%*\\,"'-])(?:(?<=')[^'\n]+|(?<=")[^"\n]+|[^\s"';|&]+)"""


@cache  # it is slow to compile, and many commands never need it
def _login() -> re.Pattern[str]:
    return re.compile(rf"\b({'|'.join(_BEFORE_PASSWORD)}){_PASSWORD}")


def without_login_passwords(text: str) -> str:
    count = int(bool(re.search(r"[\s,]", text)))  # a single word is no command
    while count:  # one command may have several, as in `snmpget -A PASSWORD -X PASSWORD`
        text, count = _login().subn(rf"\1{MASK}", text)
    return text


def has_user_and_password(text: str) -> bool:
    """Whether any command has `-u NAME -p WORD`. Outside a meter, that may be a partition."""
    user, password = rf"-[uU]{_GAP}[\w$@{{}}-]+[\"']?", rf"-[pP]{_GAP}(?!\d+\b){_PASSWORD}"
    return bool(re.search(rf"\s(?:{user}{_GAP}{password}|{password}[\"']?{_GAP}{user})", text))
