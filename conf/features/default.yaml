# This file sets nothing. It lets a sweep include the default features: -m features=default,tfidf
