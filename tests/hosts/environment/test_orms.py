"""Recording a value of Django or peewee runs no query."""

import django
import peewee
import pytest
from django.conf import settings
from django.core.paginator import Paginator
from django.db import connection, models
from django.test.utils import CaptureQueriesContext
from django.utils.functional import SimpleLazyObject
from helpers import kept

from arcaeon_instrument import record_tool

settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}})
django.setup()


class Shop(models.Model):
    class Meta:
        app_label = "shop"


class Customer(models.Model):
    name = models.TextField()
    shop = models.ForeignKey(Shop, models.CASCADE)

    class Meta:
        app_label = "shop"
        ordering = ("id",)

    def __str__(self):
        return f"{self.name} of {self.shop}"


FIRST = {"id": 1, "name": "first", "shop_id": 1}


@pytest.fixture(scope="module", autouse=True)
def tables():
    with connection.schema_editor() as editor:
        editor.create_model(Shop)
        editor.create_model(Customer)
    Customer.objects.create(name="first", shop=Shop.objects.create())


def evaluated(query):
    len(query)
    return query


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: Customer.objects.get(), FIRST),
        (lambda: Customer.objects.only("id").get(), {"id": 1}),
        (lambda: Customer.objects.select_related().get(), {**FIRST, "shop": {"id": 1}}),
        (lambda: Shop.objects.prefetch_related("customer_set").get(), {"id": 1, "customer_set": [FIRST]}),
        (lambda: evaluated(Customer.objects.all()), [FIRST]),
        (lambda: Customer.objects.all(), "QuerySet>"),
        (lambda: Shop.objects.get().customer_set, "RelatedManager>"),
        (lambda: SimpleLazyObject(Customer.objects.get), "SimpleLazyObject>"),
        (lambda: Paginator(Customer.objects.all(), 5).page(1), "Page>"),
    ],
)
def test_django(make, expected):
    value = make()
    with CaptureQueriesContext(connection) as queries:
        recorded = kept(value)
    assert list(queries) == []
    assert recorded.endswith(expected) if type(expected) is str else recorded == expected


@pytest.mark.parametrize("shape", ["alone", "in a list", "in a tuple"])
def test_a_whole_call_with_lazy_arguments_and_a_lazy_result(recorder, shape):
    @record_tool(recorder=recorder)
    def show(user, customers):
        return {"alone": user, "in a list": [user] * 40, "in a tuple": (user, customers)}[shape]

    with CaptureQueriesContext(connection) as queries:
        show(SimpleLazyObject(Customer.objects.get), Customer.objects.all())
    assert list(queries) == []


def test_peewee():
    database = peewee.SqliteDatabase(":memory:")

    class Author(database.Model):
        name = peewee.TextField()

    class Book(database.Model):
        author = peewee.ForeignKeyField(Author, backref="books")

        def __str__(self):
            return self.author.name

    database.create_tables([Author, Book])
    Book.create(author=Author.create(name="first"))
    book = Book.get()
    queries = []
    database.connection().set_trace_callback(queries.append)
    assert kept(book) == {"id": 1, "author": 1}
    assert kept(Book.select()).endswith("ModelSelect>")
    assert queries == []
