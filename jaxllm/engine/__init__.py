"""From prompts to outputs: settings, intake, the loop and completion."""
