"""Recording a value runs no query. Django and peewee have their tests in `environment/`."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
from helpers import kept
from sqlalchemy import ForeignKey, create_engine, event, select
from sqlalchemy.ext.associationproxy import association_proxy
from sqlalchemy.orm import DeclarativeBase, Mapped, MappedAsDataclass, Session, mapped_column, relationship


class Base(DeclarativeBase):
    pass


class Customer(MappedAsDataclass, Base):
    __tablename__ = "customer"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]
    notes: Mapped[str] = mapped_column(repr=False)
    shop_id: Mapped[int] = mapped_column(ForeignKey("shop.id"))
    shop: Mapped["Shop"] = relationship(back_populates="customers", init=False)


class Shop(Base):
    __tablename__ = "shop"
    id: Mapped[int] = mapped_column(primary_key=True)
    customers: Mapped[list[Customer]] = relationship(back_populates="shop")
    dynamic = relationship(Customer, lazy="dynamic", viewonly=True)
    names = association_proxy("customers", "name", creator=str)

    def __repr__(self):
        return f"Shop({self.customers})"


@dataclass
class Answer:
    shop: Shop


class Summary:
    def __init__(self, shop):
        self._shop = shop

    def __repr__(self):
        return f"{len(self._shop.customers)} customers"


FIRST = {"id": 1, "name": "first", "notes": "[masked:hidden]", "shop_id": 1}


@pytest.fixture
def session():
    engine = create_engine("sqlite://")
    Base.metadata.create_all(engine)
    with engine.begin() as connection:
        connection.exec_driver_sql("insert into shop values (1)")
        connection.exec_driver_sql("insert into customer values (1, 'first', '', 1), (2, 'second', '', 1)")
    with Session(engine) as session:
        session.queries = []
        event.listen(engine, "before_cursor_execute", lambda *details: session.queries.append(details[2]))
        yield session
    engine.dispose()


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda session: session.get(Customer, 1), FIRST),
        (lambda session: session.get(Shop, 1), {"id": 1}),
        (lambda session: Answer(session.get(Shop, 1)), {"shop": {"id": 1}}),
        (lambda session: session.execute(select(Shop)).one(), {"Shop": {"id": 1}}),
        (lambda session: session.execute(select(Shop.id)).mappings().one(), {"id": 1}),
        (lambda session: session.query(Customer), "Query>"),
        (lambda session: session.get(Shop, 1).dynamic, "AppenderQuery>"),
        (lambda session: session.get(Shop, 1).names, "AssociationList>"),
        (lambda session: Summary(session.get(Shop, 1)), "Summary>"),
        (lambda session: SimpleNamespace(shops=[session.get(Shop, 1)]), "SimpleNamespace>"),
    ],
)
def test_only_what_is_loaded_is_recorded(session, make, expected):
    value = make(session)
    session.queries.clear()
    recorded = kept(value)
    assert session.queries == []
    assert recorded.endswith(expected) if type(expected) is str else recorded == expected


def test_a_model_that_a_commit_has_expired_is_not_loaded_again(session):
    customer = session.get(Customer, 1)
    session.commit()
    session.queries.clear()
    assert kept(customer) == {}
    assert session.queries == []


def test_loaded_relations_are_followed_for_one_step(session):
    customer = session.get(Customer, 1)
    assert len(customer.shop.customers) == 2
    assert kept(customer) == {**FIRST, "shop": {"id": 1}}
    assert [each["name"] for each in kept(customer.shop)["customers"]] == ["first", "second"]
