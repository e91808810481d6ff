model: null  # a run's folder, or its model/
text: null  # a text to explain; null lists each label's strongest terms
label: null  # the label to explain; null is the predicted one, or all
against: null  # explain why `label` scores above this other label
columns: null  # the row's other columns, if the model takes any: {age:31,channel:email}
top_k: 10  # terms to show
json: false  # print JSON, with every term of the text
