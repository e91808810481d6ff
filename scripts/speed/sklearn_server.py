"""What `serve` replaces: FastAPI round a pickled scikit-learn pipeline.

python sklearn_server.py MODEL.pickle
"""

import pickle
import socket
import sys
from pathlib import Path
from typing import Any

import numpy as np
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel


class Request(BaseModel):
    texts: list[str]


def main(model: str) -> None:
    pipeline, app = pickle.loads(Path(model).read_bytes()), FastAPI()
    # In any other order, scikit-learn copies all the weights for each request.
    pipeline[-1].coef_ = np.asfortranarray(pipeline[-1].coef_)

    # In the event loop, where it answers more requests a second than in FastAPI's threads.
    @app.post("/predict")
    async def predict(request: Request) -> dict[str, Any]:
        scores = pipeline.decision_function(request.texts)
        pairs = zip(
            pipeline.classes_[scores.argmax(1)].tolist(), scores.max(1).tolist(), strict=True
        )
        return {"predictions": [{"predicted": label, "confidence": x} for label, x in pairs]}

    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(f"Serving on http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False)).run([listener])


if __name__ == "__main__":
    main(sys.argv[1])
