import json

TEMPLATE = ["--chat-template", "One, two, {{ messages[0].content }},"]
SAMPLED = [{"prompt": f"Chapître {n} 日本", "max_tokens": 1 + n % 3} for n in range(6)]


def text_of(requests):
    return "".join(
        (r if isinstance(r, str) else json.dumps(r, ensure_ascii=False)) + "\n" for r in requests
    )


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
