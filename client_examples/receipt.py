"""Turn a picture of a receipt into a pydantic object, with OpenAI's SDK. The example draws the receipt itself.

First: bulkhead serve --model HuggingFaceTB/SmolVLM-256M-Instruct
usage: receipt.py [http://HOST:GATEWAY_PORT]
"""

import base64
import io
import os
import sys

from openai import OpenAI
from PIL import Image, ImageDraw
from pydantic import BaseModel


class Receipt(BaseModel):
    store: str
    date: str
    total: float


def draw_receipt(store, date, prices):
    rows = [("Date:", date), *((item, f"{price:.2f}") for item, price in prices.items())]
    rows.append(("TOTAL", f"{sum(prices.values()):.2f}"))
    page = Image.new("RGB", (512, 512), "white")
    pen = ImageDraw.Draw(page)
    pen.text((256, 50), store, "black", anchor="mm", font_size=40)
    for index, (left, right) in enumerate(rows):
        pen.text((60, 130 + 60 * index), left, "black", anchor="lm", font_size=30)
        pen.text((452, 130 + 60 * index), right, "black", anchor="rm", font_size=30)
    return page


def data_url(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def main(url="http://127.0.0.1:9000"):
    client = OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("BULKHEAD_API_KEY") or "none")
    image = draw_receipt("Corner Bakery", "2025-03-14", {"Bread": 3.50, "Coffee": 2.75, "Apple pie": 6.20})
    content = [
        # "low" reads the picture as one tile of 512 pixels. Leave it out for small print.
        {"type": "image_url", "image_url": {"url": data_url(image), "detail": "low"}},
        {"type": "text", "text": "Read this receipt. Give the store, the date and the total as JSON."},
    ]
    completion = client.chat.completions.parse(
        model="llm", messages=[{"role": "user", "content": content}], response_format=Receipt, temperature=0
    )
    print(repr(completion.choices[0].message.parsed))


if __name__ == "__main__":
    main(*sys.argv[1:])
