import ctypes
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests.runtime.recording import MEMBERS, Member, Table
from tests.sanitizers.turns import wrap_table


def test_each_member_is_called_alone_with_its_arguments():
    inside, seen = [], {}

    def member(number, *arguments):
        inside.append(number)
        time.sleep(0.002)
        seen[number] = arguments, list(inside)
        inside.remove(number)
        return 100 + number

    numbers = range(len(MEMBERS))
    table = Table(*(Member(partial(member, number)) for number in numbers))
    wrap_table(ctypes.addressof(table))
    with ThreadPoolExecutor(4) as threads:
        statuses = list(threads.map(lambda number: table[number](number, 2**63, 5, 7), numbers))
    assert statuses == [100 + number for number in numbers]
    assert seen == {number: ((number, 2**63, 5, 7), [number]) for number in numbers}
