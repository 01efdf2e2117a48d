# Sourced by gpt.sh and llama.sh. Takes their folder and file, and writes $out/corpus_text_document.
python=${PYTHON:-python}
root=$(dirname "$0")/..
out=${1:?usage: $0 OUTPUT_FOLDER [TEXT_OR_JSONL_FILE] [further trainer flags]}
shift
text=
if [[ $# -gt 0 && $1 != -* ]]; then
    text=$1
    shift
fi
mkdir -p "$out"

if [ -z "$text" ]; then
    text=$out/reference.jsonl
    "$python" -c '
import json
from pydoc_data.topics import topics

for topic in topics.values():
    print(json.dumps({"text": topic}))' > "$text"
fi

"$python" "$root/tools/preprocess_data.py" --input "$text" --output-prefix "$out/corpus" \
    --tokenizer-type ByteTokenizer --append-eod --workers 1
