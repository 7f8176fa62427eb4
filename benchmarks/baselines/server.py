"""FastAPI, with one call of the model for each request."""

import threading

import uvicorn
from fastapi import FastAPI
from models import Explainer, Interpreter
from task import TASK

app, semaphore = FastAPI(), threading.Semaphore(TASK["threads"])
explainer, interpreter = Explainer(TASK["models"][0]), Interpreter(TASK["models"][1])


@app.post("/v1/explain")
def explain_row(row: dict) -> dict:
    with semaphore:
        return explainer([row])[0]


@app.post("/v1/interpret")
def interpret_row(row: dict) -> dict:
    with semaphore:
        return interpreter([row])[0]


uvicorn.run(app, port=TASK["port"], log_level="warning", timeout_keep_alive=120)
