@echo off
setlocal
if not defined PYTHON set PYTHON=python
"%PYTHON%" "%~dp0tasks.py" train %*
