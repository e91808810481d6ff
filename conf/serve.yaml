model: null  # a run's folder, or its model/
host: 127.0.0.1  # the address to listen on; 0.0.0.0 lets other machines in
port: 8000  # 0 takes any free port
allowed_hosts: null  # more names that the Host header may have, such as a proxy's
allowed_origins: null  # sites whose pages may call the server (CORS), such as [https://example.org]
max_texts: 1000  # in one request
max_characters: 100000  # in one text or cell, and in all the texts of one request to /explain
max_body_megabytes: 2.0  # the size of one request
trainer:
  device: auto  # cpu, cuda or cuda:N
encoder:
  model: null  # the new place of an encoder's folder that has moved since training
