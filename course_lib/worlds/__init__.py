"""Where routes are run: the toy language, task tables, and GPT-2, counted or free."""

from course_lib.worlds.free.export import save_pretrained
from course_lib.worlds.free.world import free_gpt2_world
from course_lib.worlds.gpt2 import gpt2_world
from course_lib.worlds.table_file import read_table, write_table
from course_lib.worlds.toy import toy_corpus, toy_world

__all__ = [
    "free_gpt2_world",
    "gpt2_world",
    "read_table",
    "save_pretrained",
    "toy_corpus",
    "toy_world",
    "write_table",
]
