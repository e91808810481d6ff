name: nbsvm
