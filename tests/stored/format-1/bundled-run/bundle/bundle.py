


def load_environment():
    import json, pathlib, datasets

    def rows(file):
        lines = pathlib.Path(__file__).with_name(file).read_bytes().splitlines()
        return datasets.Dataset.from_list([json.loads(line) for line in lines])

    return __import__('pkgutil').resolve_name('rl_envs._search:SearchEnv')(**{'corpus': __import__('pkgutil').resolve_name('rl_envs._search:Corpus')(*[[{'title': '', 'text': "Italy's capital: Rome"}, {'title': '', 'text': "Spain's capital: Madrid"}]], **{}), 'max_turns': 1}, **{key: rows(file) for key, file in {'dataset': 'train_dataset.jsonl'}.items()})
