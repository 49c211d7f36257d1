"""What a page of the manual asks its reader to type."""

import re


def commands_in(text):
    """Return the arguments of each line that runs wisemae, by itself or as a job."""
    joined = re.sub(r" \\\n +", " ", text)
    return re.findall(r"(?:^(?: {4})?(?:[A-Z_]+=\S+ )*wisemae|-m jobs\.wisemae_job) ([a-z]+\b.*)", joined, re.MULTILINE)


def settings_files_in(text):
    """Return each YAML block, under the name that its first line gives as a comment, if it does."""
    blocks = re.findall(r"```yaml\n(?:# (\S+\.yaml)\n)?(.*?)```", text, re.DOTALL)
    return {name or f"{number}.yaml": content for number, (name, content) in enumerate(blocks)}
