"""A checkout service that places each order once, however often it is sent. Run `make bookstore`."""

import os
from contextlib import asynccontextmanager
from decimal import Decimal

from fastapi import Depends, FastAPI, Header, HTTPException, Request
from pydantic import BaseModel, PositiveInt

import ridethrough
from ridethrough.http.starlette import idempotent

SCHEMA = """
SELECT pg_advisory_xact_lock(hashtext('bookstore schema'));
CREATE TABLE IF NOT EXISTS books (
    id int PRIMARY KEY, title text NOT NULL, price numeric NOT NULL, stock int NOT NULL);
CREATE TABLE IF NOT EXISTS orders (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    customer text NOT NULL, book int NOT NULL REFERENCES books, copies int NOT NULL, total numeric NOT NULL);
INSERT INTO books VALUES (1, 'Middlemarch', 12.50, 1000), (2, 'Moby-Dick', 9.90, 3) ON CONFLICT DO NOTHING;
"""

db = ridethrough.AsyncDatabase(os.environ["DATABASE_URL"])


@asynccontextmanager
async def lifespan(app):
    async with db:
        await db.execute(SCHEMA)
        yield


app = FastAPI(lifespan=lifespan)


class Basket(BaseModel):
    book: PositiveInt
    copies: PositiveInt = 1


class Order(BaseModel):
    id: int
    total: Decimal


async def sign_in(request: Request, customer: str = Header()) -> str:
    """Where a real shop checks a session or a token."""
    request.state.customer = customer
    return customer


@app.post("/orders", status_code=201)
@idempotent(scope=lambda request: request.state.customer)
@db.transactional
async def check_out(
    tx: ridethrough.AsyncTransaction, basket: Basket, customer: str = Depends(sign_in)
) -> Order:
    total = await tx.fetch_value(
        "UPDATE books SET stock = stock - %(copies)s WHERE id = %(book)s AND stock >= %(copies)s"
        " RETURNING price * %(copies)s",
        basket.model_dump(),
    )
    if total is None:
        raise HTTPException(404, "That book is not in stock.")
    order = await tx.fetch_value(
        "INSERT INTO orders (customer, book, copies, total) VALUES (%s, %s, %s, %s) RETURNING id",
        (customer, basket.book, basket.copies, total),
    )
    tx.on_commit(lambda: print(f"Sending the receipt for order {order}."))
    return Order(id=order, total=total)
