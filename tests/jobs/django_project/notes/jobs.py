from django.db import connection

from ..app import jobs
from .models import Note


@jobs.job
def say(text: str):
    print(text, Note._meta.label)


@jobs.job(process=True, tries=1)
def cut_in_a_child():
    connection.cursor().execute("SELECT pg_terminate_backend(pg_backend_pid())")


@jobs.job(process=True, tries=1)
def query_in_a_child():
    connection.cursor().execute("SELECT 1")
    say.dispatch_blocking("from the child")
