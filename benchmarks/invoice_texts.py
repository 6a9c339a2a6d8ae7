"""Seeded invoices in five layouts, with the truth about each."""

import datetime
import random
from collections.abc import Callable
from decimal import Decimal
from typing import NamedTuple

SELLERS = ["Harbour Tools Ltd", "Nordlys Office AS", "Pinewood Supply Co", "Atlas Print GmbH", "Bluefield Catering"]
BUYERS = ["Maren Olsen", "Tariq Haddad", "Mori Dental Clinic", "Paulo Reis", "Vogel Architects", "Sam Okafor"]
GOODS = [
    *("Oak desk", "Office chair", "Laser printer", "Paper A4", "Cordless drill", "Safety gloves", "Coffee beans"),
    *("Window cleaning", "Site survey", "LED panel", "Whiteboard", "Steel shelf", "USB cable", "Delivery"),
]
DATE_FORMATS = ["%Y-%m-%d", "%Y-%m-%d", "%B %-d, %Y", "%-d %B %Y", "%d %b %Y"]


class Parts(NamedTuple):
    """As they are printed. A field that the invoice lacks is empty."""

    number: str
    seller: str
    buyer: str
    issued: str
    due: str
    order: str
    lines: list[tuple[str, int, str, str]]
    total: str


def _if(value: str, pattern: str) -> str:
    return pattern.format(value) if value else ""


def _form(p: Parts) -> str:
    rows = "".join(f"{count} x {item} at {price}\n" for item, count, price, _ in p.lines)
    head = f"{p.seller}\nInvoice {p.number}\nDate: {p.issued}\n" + _if(p.due, "Due: {}\n") + _if(p.order, "PO: {}\n")
    return f"{head}Bill to: {p.buyer}\n\n{rows}\nTotal: {p.total}\n"


def _table(p: Parts) -> str:
    rows = "".join(f"| {item} | {count} | {price} | {amount} |\n" for item, count, price, amount in p.lines)
    head = f"# Invoice {p.number}\n\nFrom: {p.seller}\nTo: {p.buyer}\nIssued on {p.issued}\n"
    table = f"| Item | Qty | Unit price | Amount |\n|---|---|---|---|\n{rows}"
    return (
        head + _if(p.order, "Purchase order: {}\n") + f"\n{table}\nAmount due: {p.total}\n" + _if(p.due, "Pay by {}\n")
    )


def _columns(p: Parts) -> str:
    rows = "".join(f"{item:<20}{count:>4}{price:>12}{amount:>12}\n" for item, count, price, amount in p.lines)
    head = f"INVOICE No. {p.number}\nSupplier: {p.seller}\nCustomer: {p.buyer}\nInvoice date: {p.issued}\n"
    head += _if(p.due, "Due date: {}\n") + _if(p.order, "Your order: {}\n")
    return f"{head}\n{'Description':<20}{'Qty':>4}{'Price':>12}{'Amount':>12}\n{rows}{'TOTAL':<36}{p.total:>12}\n"


def _letter(p: Parts) -> str:
    goods = "; ".join(f"{item}, {count} at {price} each" for item, count, price, _ in p.lines)
    body = f"here is invoice {p.number}, dated {p.issued}" + _if(p.order, ", for your purchase order {}")
    ending = f"The total is {p.total}" + _if(p.due, ", payable by {}")
    return f"Dear {p.buyer},\n\n{body}. It covers: {goods}. {ending}.\n\nKind regards,\n{p.seller}\n"


def _bullets(p: Parts) -> str:
    rows = "".join(f"- {item} (quantity {count}, unit price {price})\n" for item, count, price, _ in p.lines)
    head = f"Invoice number: {p.number}\nSold by: {p.seller}\nSold to: {p.buyer}\nIssue date: {p.issued}\n"
    tail = f"Grand total: {p.total}\n" + _if(p.order, "PO number: {}\n") + _if(p.due, "Payment due: {}\n")
    return f"{head}Items:\n{rows}{tail}Thank you for your business.\n"


LAYOUTS: list[Callable[[Parts], str]] = [_form, _table, _columns, _letter, _bullets]


def invoice(draw: random.Random, index: int) -> tuple[str, dict]:
    issued = datetime.date(2025, 1, 1) + datetime.timedelta(draw.randrange(600))
    lines = [
        {"item": item, "quantity": draw.randint(1, 12), "unit_price": Decimal(draw.randrange(150, 45_000)).scaleb(-2)}
        for item in draw.sample(GOODS, draw.randint(1, 4))
    ]
    truth = {
        "number": draw.choice(["{}", "INV-{}", "A{}"]).format(draw.randrange(1000, 99999)),
        "seller": draw.choice(SELLERS),
        "customer": draw.choice(BUYERS),
        "issued": issued,
        "due": issued + datetime.timedelta(draw.choice([14, 30, 45])) if draw.random() < 0.6 else None,
        "purchase_order": f"PO-{draw.randrange(100, 9999)}" if draw.random() < 0.5 else None,
        "lines": lines,
        "total": sum(line["quantity"] * line["unit_price"] for line in lines),
    }
    dates, money = draw.choice(DATE_FORMATS), draw.choice(["${:,}", "${:,}", "{}", "€{}", "£{:,}"]).format
    rows = [(item, count, money(price), money(count * price)) for item, count, price in map(dict.values, lines)]
    due, order = truth["due"].strftime(dates) if truth["due"] else "", truth["purchase_order"] or ""
    parties = truth["number"], truth["seller"], truth["customer"]
    parts = Parts(*parties, issued.strftime(dates), due, order, rows, money(truth["total"]))
    return LAYOUTS[index % len(LAYOUTS)](parts), truth
